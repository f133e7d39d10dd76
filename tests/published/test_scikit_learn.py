"""Pipelines as skl2onnx writes them."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, PolynomialFeatures, RobustScaler, StandardScaler
from sklearn.svm import SVR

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
        (SVR(), "support vector machine"),
    ],
)
def test_what_has_no_gradient_is_refused(estimator, reason):
    with pytest.raises(ad.NotDifferentiableError, match=reason):
        ad.grad(converted(StandardScaler(), estimator))
