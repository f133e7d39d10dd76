from tests.rules.case import Case

CASES = [
    Case(
        "s = SequenceConstruct(a, b) t = SequenceInsert(s, c, at) y = ConcatFromSequence<axis = 0>(t)",
        a=(2, 3),
        b=(1, 3),
        c=(2, 3),
        at=1,
    ),
    Case("s = SplitToSequence<axis = 1>(x, sizes) y = SequenceAt(s, at)", x=(2, 5), sizes=[2, 3], at=-1),
    Case(
        "s = SplitToSequence<keepdims = 0>(x) t = SequenceErase(s, at) "
        "y = ConcatFromSequence<axis = -1, new_axis = 1>(t)",
        x=(3, 2),
        at=0,
    ),
    Case("maybe = Optional(x) y = OptionalGetElement(maybe)", x=(2, 3)),
    Case(
        "s = SequenceConstruct(a, b) t = SequenceMap<body = each (float[N, 3] item) => (float[N, 3] sine) "
        "{ sine = Sin(item) }>(s) y = ConcatFromSequence<axis = 0>(t)",
        a=(2, 3),
        b=(1, 3),
    ),
    Case(
        "last, y = Scan<num_scan_inputs = 1, body = step (h, row) => (next, out) "
        "{ next = Mul(h, row) out = Sin(next) }>(first, x)",
        first=(2,),
        x=(3, 2),
    ),
]
