import onnx

import onnx_autodiff as ad
from onnx_autodiff.graph.schemas import NEWEST_OPSET
from tests.rules import operator_page
from tests.rules.cases import CASES
from tests.rules.edges import EDGES
from tests.support.models import op_types

STATUSES = {info.operator: info.status for info in ad.ops()}


def test_every_standard_operator_is_covered_or_has_no_derivative():
    history = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain and s.since_version <= NEWEST_OPSET]
    current = {s.name for s in history if not onnx.defs.get_schema(s.name, NEWEST_OPSET).deprecated}
    assert len(current) > 190
    assert {name for name in current if STATUSES.get(name, "missing") == "missing"} == set()


def test_every_standard_rule_and_expansion_has_a_case():
    cases = [*CASES, *(edge.case for edge in EDGES)]
    tested = {op_type for case in cases for op_type in op_types(case.model())}
    covered = {name for name, status in STATUSES.items() if status in ("rule", "expanded") and "." not in name}
    assert covered - tested == set()


def test_the_page_of_operators_is_current():
    assert operator_page.PATH.read_text() == operator_page.render(), f"Run `{operator_page.COMMAND}`"
