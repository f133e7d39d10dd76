"""The value and the gradient of each further loss, against PyTorch's."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random, run

pytestmark = pytest.mark.external
torch = pytest.importorskip("torch")
F = torch.nn.functional

Z = 2 * random(6, 7, 4)
LABELS = np.random.default_rng(0).integers(4, size=(6, 7))
IGNORING = np.where(random(6, 7) > 1, -100, LABELS)
CHANCES = 1 / (1 + np.exp(-random(6, 7, 4, seed=1)))
WEIGHTS = [0.5, 2.0, 0.0, 1.5]
MASK = (np.arange(7) < np.array([[7], [5], [6], [7], [4], [5]])).astype(np.int64)
TRANSCRIPTS = np.array([[1, 2, 2], [3, 1, -100], [2, -100, -100], [-100] * 3, [1, 1, -100], [3, 2, 1]])
W = torch.tensor(WEIGHTS)


def focal(z, t, weight=None, gamma=2):
    each = F.cross_entropy(z.mT, t, reduction="none")
    shares = (t >= 0) * (1 if weight is None else weight[t.clamp(min=0)])
    return ((1 - (-each).exp()) ** gamma * each * shares).sum() / shares.sum()


def sigmoid_focal(z, t):
    p = z.sigmoid()
    return ((1 - (p * t + (1 - p) * (1 - t))) ** 2 * F.binary_cross_entropy_with_logits(z, t, reduction="none")).mean()


def dice(p, t, axes):
    return (1 - (2 * (p * t).sum(axes) + 1e-5) / ((p + t).sum(axes) + 1e-5)).mean()


def ctc(z, t, **options):
    lengths = torch.tensor(MASK.sum(1))
    return F.ctc_loss(z.log_softmax(-1).transpose(0, 1), t[t >= 0], lengths, (t >= 0).sum(1), **options)


def ranking(z, t, scale=20):
    """sentence-transformers' MultipleNegativesRankingLoss on its mean pooling."""
    mask = torch.tensor(MASK)[..., None]
    anchors, *others = ((z * mask).sum(1) / mask.sum(1)).reshape(len(t), -1, 4).unbind(1)
    return F.cross_entropy(scale * F.normalize(anchors) @ F.normalize(torch.cat(others)).T, torch.arange(len(t)))


CASES = {
    "weights": ("cross-entropy", {"class_weights": WEIGHTS}, IGNORING, lambda z, t: F.cross_entropy(z.mT, t, W)),
    "weights, smoothed": (
        "cross-entropy",
        {"class_weights": WEIGHTS, "label_smoothing": 0.1},
        IGNORING,
        lambda z, t: F.cross_entropy(z.mT, t, W, label_smoothing=0.1),
    ),
    "multi-label": (
        "bce",
        {"class_weights": WEIGHTS},
        CHANCES.round(),
        lambda z, t: F.binary_cross_entropy_with_logits(z, t, pos_weight=W),
    ),
    "focal": ("focal", {}, IGNORING, focal),
    "focal, weights": ("focal", {"class_weights": WEIGHTS, "focal_gamma": 3}, IGNORING, lambda z, t: focal(z, t, W, 3)),
    "binary focal": ("binary-focal", {}, CHANCES, sigmoid_focal),
    "dice": ("dice", {}, LABELS, lambda z, t: dice(z.softmax(-1), F.one_hot(t), 1)),
    "binary dice": ("binary-dice", {}, CHANCES.round(), lambda z, t: dice(z.sigmoid(), t, (1, 2))),
    "ctc": ("ctc", {}, TRANSCRIPTS, ctc),
    "ctc, summed": (
        "ctc",
        {"reduction": "sum", "blank": 3},
        np.where(TRANSCRIPTS == 3, 0, TRANSCRIPTS),
        lambda z, t: ctc(z, t, reduction="sum", blank=3),
    ),
    "pairs": ("contrastive", {}, np.arange(3), ranking),
    "triples": ("contrastive", {"temperature": 0.1}, np.arange(2), lambda z, t: ranking(z, t, 10)),
}


def assert_agrees(got, reference):
    z = torch.tensor(Z, requires_grad=True)
    (loss := reference(z)).backward()
    np.testing.assert_allclose(got["loss"], loss.item(), rtol=1e-5)
    np.testing.assert_allclose(got["z_grad"], z.grad, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_loss(name):
    kind, options, target, reference = CASES[name]
    masks = {"attention_mask": MASK} if kind in ("ctc", "contrastive") else {}
    inputs = "float[N, T, 4] z" + ", int64[N, T] attention_mask" * len(masks)
    derived = ad.grad(parse(f"g ({inputs}) => (float[N, T, 4] y) {{ y = Identity(z) }}"), loss=kind, **options)
    assert_agrees(run(derived, masks, z=Z, target=target), lambda z: reference(z, torch.tensor(target)))


def test_ctc_with_time_first_and_no_mask():
    model = parse("g (float[N, T, 4] z) => (float[T, N, 4] y) { y = Transpose<perm = [1, 0, 2]>(z) }")
    got = run(ad.grad(model, loss="ctc"), z=Z, target=TRANSCRIPTS, input_lengths=MASK.sum(1))
    assert_agrees(got, lambda z: ctc(z, torch.tensor(TRANSCRIPTS)))


def test_distillation():
    student = parse("g (float[N, T, 4] z, float[N, T, 4] x) => (float[N, T, 4] y) { y = Identity(z) }")
    teacher = parse("g (float[N, T, 4] x) => (float[N, T, 4] p) { p = Softmax(x) }")
    derived = ad.grad(student, wrt="z", teacher=teacher, loss=["kl*0.7", "cross-entropy*0.3"], temperature=3)

    def hinton(z):
        soft = F.kl_div((z / 3).log_softmax(-1), (torch.tensor(CHANCES) / 3).softmax(-1), reduction="sum") / (6 * 7)
        return 0.7 * 9 * soft + 0.3 * F.cross_entropy(z.mT, torch.tensor(LABELS))

    assert_agrees(run(derived, z=Z, x=CHANCES, target=LABELS), hinton)
