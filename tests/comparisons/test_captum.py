"""`explain` beside Captum, on a pretrained ResNet and on the DistilBERT that was tuned on SST-2."""

import copy

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import onnx_autodiff as ad
from tests.support.command import succeeds
from tests.support.models import run

pytestmark = [pytest.mark.external, pytest.mark.network, pytest.mark.filterwarnings("ignore")]
torch, transformers, captum = map(pytest.importorskip, ("torch", "transformers", "captum.attr"))

RESNET, SST2 = "microsoft/resnet-50", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEW, STEPS, DRAWS = "The plot is thin, but the acting is wonderful.", 8, 16


class Logits(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, *inputs):
        return self.network(*inputs).logits


def exported(network, processor, inputs, axes, folder):
    names = {"input_names": list(inputs), "output_names": ["logits"], "dynamic_axes": dict.fromkeys(inputs, axes)}
    names["do_constant_folding"] = False  # Folding the batch norms would round the weights.
    torch.onnx.export(Logits(network).eval(), (*inputs.values(),), folder / "model.onnx", dynamo=False, **names)
    for part in (network.config, processor):
        part.save_pretrained(folder)
    return folder, Logits(network).eval(), (*inputs.values(),)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder, processor = tmp_path_factory.mktemp("resnet"), transformers.AutoImageProcessor.from_pretrained(RESNET)
    Image.fromarray(load_sample_image("flower.jpg")).save(folder / "flower.png")
    pixels = processor(Image.open(folder / "flower.png"), return_tensors="pt")
    network = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return exported(network, processor, dict(pixels), {0: "batch"}, folder)


@pytest.fixture(scope="module")
def distilbert(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    tokens = dict(tokenizer(REVIEW, return_tensors="pt", return_token_type_ids=False))
    network = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    return exported(network, tokenizer, tokens, {0: "batch", 1: "tokens"}, tmp_path_factory.mktemp("distilbert"))


def distance(got, wanted):
    wanted = wanted.detach().numpy() if torch.is_tensor(wanted) else wanted
    return np.linalg.norm(got - wanted.reshape(got.shape)) / np.linalg.norm(wanted)


def assert_within_sampling_error(ours, theirs, runs, deviations):
    """The spread of Captum's own runs is the measure. It is sharp for an image, and rough for a dozen tokens."""
    torch.manual_seed(0)
    samples = np.stack([theirs().detach().numpy().reshape(ours.shape) for _ in range(runs)])
    deviation = np.sqrt(samples.var(0, ddof=1).sum() * (1 + 1 / runs))
    assert np.linalg.norm(ours - samples.mean(0)) < deviations * deviation
    norms = list(map(np.linalg.norm, samples))
    assert 0.7 * min(norms) < np.linalg.norm(ours) < 1.4 * max(norms)


def test_the_gradient_of_an_image(resnet):
    """In float32, rounding puts some Relus on either side of their kinks, which moves it by up to a percent."""
    folder, network, (pixels,) = resnet
    exact, pixels = copy.deepcopy(network).double(), pixels.double()
    got = run(ad.explain(folder / "model.onnx", method="gradient", dtype="float64"), pixel_values=pixels.numpy())
    wanted = captum.Saliency(exact).attribute(pixels, target=int(exact(pixels).argmax()), abs=False)
    assert distance(got["pixel_values_attribution"], wanted) < 1e-9


@pytest.mark.parametrize("method", ["gradcam", "integrated-gradients"])
def test_an_image(resnet, method):
    folder, network, (pixels,) = resnet
    target, options = int(network(pixels).argmax()), {}
    if method == "gradcam":
        layer = network.network.resnet.encoder.stages[-1]
        small = captum.LayerGradCam(network, layer).attribute(pixels, target, relu_attributions=True)
        wanted = captum.LayerAttribution.interpolate(small, pixels.shape[2:], "bilinear")
    else:
        wanted = captum.IntegratedGradients(network).attribute(pixels, target=target, n_steps=STEPS)
        options = {"steps": STEPS}
    got = run(ad.explain(folder / "model.onnx", method=method, **options), pixel_values=pixels.numpy())
    assert distance(got["pixel_values_attribution"], wanted) < 0.005


@pytest.mark.parametrize("method", ["smoothgrad", "gradient-shap"])
def test_an_image_with_chance(resnet, method):
    folder, network, (pixels,) = resnet
    target, spread = int(network(pixels).argmax()), 0.02 * float(pixels.max() - pixels.min())

    def theirs():
        if method == "gradient-shap":
            return captum.GradientShap(network).attribute(pixels, pixels * 0, DRAWS, target=target)
        tunnel = captum.NoiseTunnel(captum.Saliency(network))
        return tunnel.attribute(pixels, "smoothgrad", DRAWS, 8, spread, target=target, abs=False)

    options = {"noise": 0.02} if method == "smoothgrad" else {}
    explainer = ad.explain(folder / "model.onnx", method=method, steps=DRAWS, **options)
    got = run(explainer, pixel_values=pixels.numpy())["pixel_values_attribution"]
    assert_within_sampling_error(got, theirs, runs=2, deviations=1.5)


def test_a_picture_is_drawn(resnet, tmp_path):
    folder, network, (pixels,) = resnet
    flags = "--method", "gradcam", "--image", folder / "flower.png", "--plot", tmp_path / "heat.png"
    shown = succeeds("explain", folder, *flags, "--json").json["explanation"]
    assert shown["label"] == network.network.config.id2label[int(network(pixels).argmax())]
    assert min(Image.open(tmp_path / "heat.png").size) >= 224


@pytest.mark.parametrize("method", ["gradient", "integrated-gradients"])
def test_a_text(distilbert, method):
    folder, network, (ids, mask) = distilbert
    table, settings = network.network.distilbert.embeddings.word_embeddings, {"additional_forward_args": mask}
    shown = ad.explain(folder, text=REVIEW, method=method, **({} if method == "gradient" else {"steps": 32}))
    if method == "gradient":
        wanted = captum.LayerGradientXActivation(network, table).attribute(ids, target=1, **settings)
    else:
        wanted = captum.LayerIntegratedGradients(network, table).attribute(ids, ids * 0, 1, n_steps=32, **settings)
    assert shown.label == "POSITIVE" and shown.tokens[-3:] == ["wonderful", ".", "[SEP]"]
    assert distance(shown.attribution, wanted.sum(-1)) < 0.005


def test_too_few_steps_are_reported(distilbert):
    with pytest.warns(ad.AutodiffWarning, match="Try --steps 16"):
        ad.explain(distilbert[0], text=REVIEW, steps=4)


@pytest.mark.parametrize("method", ["smoothgrad", "gradient-shap"])
def test_a_text_with_chance(distilbert, method):
    folder, network, (ids, mask) = distilbert
    table, draws = network.network.distilbert.embeddings.word_embeddings, 64
    words, padding = table(ids).detach(), table(ids * 0).detach()

    def scores(embeddings):
        return network.network(inputs_embeds=embeddings).logits

    def theirs():
        if method == "gradient-shap":
            return captum.GradientShap(scores).attribute(words, padding, draws, target=1).sum(-1)
        tunnel, spread = captum.NoiseTunnel(captum.Saliency(scores)), 0.02 * float(words.max() - words.min())
        return (tunnel.attribute(words, "smoothgrad", draws, 64, spread, target=1, abs=False) * words).sum(-1)

    options = {"noise": 0.02} if method == "smoothgrad" else {}
    explainer = ad.explain(folder / "model.onnx", method=method, steps=draws, **options)
    got = run(explainer, input_ids=ids.numpy(), attention_mask=mask.numpy())["input_ids_attribution"]
    assert_within_sampling_error(got, theirs, runs=6, deviations=3)
