"""Pipelines as skl2onnx writes them."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, PolynomialFeatures, RobustScaler, StandardScaler
from sklearn.svm import SVC, SVR, NuSVC

import onnx_autodiff as ad
from tests.support.models import input_names, output_names, random, run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, SPECIES = load_iris(return_X_y=True)
ROWS = np.float32(X[::40])
SMALL = {"hidden_layer_sizes": [8], "max_iter": 20, "random_state": 0}


def converted(*steps, target=SPECIES):
    return to_onnx(make_pipeline(*steps).fit(X, target), ROWS)


@pytest.mark.parametrize(
    ("steps", "target", "weights"),
    [
        ((StandardScaler(), MLPClassifier(**SMALL)), SPECIES, 4),
        ((StandardScaler(), MLPClassifier(**SMALL)), np.array(["a", "b"])[SPECIES % 2], 4),
        ((MinMaxScaler(), MLPRegressor(**SMALL)), SPECIES, 6),
        ((Normalizer(), PCA(2), LogisticRegression()), SPECIES, 4),
        ((make_column_transformer((RobustScaler(), [0, 2])), LogisticRegression()), SPECIES % 2, 2),
        ((SimpleImputer(), PolynomialFeatures(), Ridge()), SPECIES, 2),
    ],
    ids=["mlp", "binary mlp", "mlp regressor", "logistic", "columns", "ridge"],
)
def test_a_pipeline_verifies(steps, target, weights):
    model = converted(*steps, target=target)
    report = ad.verify(model, ad.grad(model))
    report.raise_for_failure()
    assert len(report.gradients) == weights
    ad.verify(model, wrt=["@inputs"], data={"X": ROWS}).raise_for_failure()


@pytest.mark.parametrize("of", [[], ["output_probability"]])
def test_zipmap_is_kept_and_its_probabilities_are_differentiated(of):
    classifier = LogisticRegression()
    model = converted(classifier)
    derived = ad.grad(model, wrt=["X"], of=of)
    assert output_names(derived) == ["output_label", "output_probability", "X_grad"]
    seed, p = random(len(ROWS), 3), classifier.predict_proba(ROWS)
    results = run(derived, {"X": ROWS, input_names(derived)[1]: seed})
    assert results["output_probability"] == [pytest.approx(dict(enumerate(row)), abs=1e-5) for row in p]
    expected = (p * (seed - np.sum(p * seed, axis=1, keepdims=True))) @ classifier.coef_
    np.testing.assert_allclose(results["X_grad"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (RandomForestClassifier(2), "decision trees"),
        (GradientBoostingRegressor(n_estimators=2), "decision trees"),
    ],
)
def test_what_has_no_gradient_is_refused(estimator, reason):
    with pytest.raises(ad.NotDifferentiableError, match=reason):
        ad.grad(converted(StandardScaler(), estimator))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize(
    ("estimator", "target", "method"),
    [
        *(
            (SVR(kernel=kernel, gamma=0.05, coef0=-2), SPECIES, "predict")
            for kernel in ("linear", "poly", "rbf", "sigmoid")
        ),
        (SVC(), SPECIES % 2, "decision_function"),
        (NuSVC(decision_function_shape="ovo"), SPECIES, "decision_function"),
        (SVC(probability=True, random_state=0), SPECIES, "predict_proba"),
        (SVC(probability=True, random_state=0), np.array(["a", "b"])[SPECIES % 2], "predict_proba"),
        (GaussianProcessRegressor(kernels.RBF(), alpha=0.1, optimizer=None), SPECIES, "predict"),
        (GaussianProcessRegressor(kernels.RationalQuadratic(), alpha=0.1, optimizer=None), SPECIES, "predict"),
    ],
    ids=lambda value: str(value).split("\n")[0][:50] if not isinstance(value, np.ndarray) else "",
)
def test_a_kernel_method_has_scikit_learns_slopes(estimator, target, method, dtype):
    options = {"optim": "cdist"} if isinstance(estimator, GaussianProcessRegressor) else None
    model, predict = to_onnx(estimator.fit(X, target), ROWS, options=options), getattr(estimator, method)
    function, step = ad.Function(model, dtype=dtype), 1e-5
    columns = [(predict(ROWS + step * unit) - predict(ROWS - step * unit)) / (2 * step) for unit in np.eye(4)]
    wanted = np.stack(columns, -1).reshape(len(ROWS), -1, 4)
    got = np.einsum("b...bx->b...x", function.jacobian(ROWS)).reshape(len(ROWS), -1, 4)[:, : wanted.shape[1]]
    np.testing.assert_allclose(got, wanted, atol=2e-3 * np.abs(wanted).max())
    ad.verify(
        model, wrt=["@inputs"], data={"X": ROWS.astype(dtype or "float32") + 0.1}, dtype=dtype
    ).raise_for_failure()
