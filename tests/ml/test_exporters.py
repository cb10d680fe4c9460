"""Models as scikit-learn, XGBoost and LightGBM export them, against onnxruntime."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import skl2onnx
import torch
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common import data_types
from sklearn import ensemble, linear_model, naive_bayes, neural_network, preprocessing, svm, tree
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import onnx_fx
from tests.support.cases import CASES, as_outputs, assert_same, check_case, model_path, to_torch
from tests.support.ml import strings
from tests.support.models import check_model, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4)).astype(np.float32)
X[:, 3] = RNG.integers(6, size=120)
NUMBER = X[:, 0] * X[:, 1] + X[:, 2] + 2 * (X[:, 3] % 2) + RNG.normal(size=120) / 2
GAPS = np.where(RNG.random(X.shape) < 0.1, np.float32("nan"), X)
TARGETS = {
    "two": (NUMBER > 1).astype(int),
    "three": np.digitize(NUMBER, [0, 2]),
    "named": np.array(["low", "mid", "high"])[np.digitize(NUMBER, [0, 2])],
}
FEW = {"n_estimators": 6, "random_state": 0}
CLASSIFIERS = [
    tree.DecisionTreeClassifier(random_state=0),
    ensemble.RandomForestClassifier(**FEW),
    ensemble.GradientBoostingClassifier(**FEW),
    ensemble.AdaBoostClassifier(**FEW),
    linear_model.LogisticRegression(),
    linear_model.RidgeClassifier(),
    naive_bayes.GaussianNB(),
    neural_network.MLPClassifier((5,), max_iter=5, random_state=0),
    svm.LinearSVC(),
    svm.SVC(kernel="poly"),
    svm.NuSVC(nu=0.2, probability=True, random_state=0),
]
OTHERS = [
    ensemble.ExtraTreesRegressor(**FEW),
    ensemble.GradientBoostingRegressor(**FEW),
    ensemble.IsolationForest(**FEW),
    linear_model.Ridge(),
    svm.SVR(),
    svm.OneClassSVM(),
    preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
    make_pipeline(
        preprocessing.StandardScaler(), preprocessing.Normalizer(), preprocessing.Binarizer()
    ),
]


def name(estimator):
    return type(estimator).__name__


def exported(estimator, x, y=None):
    opsets = {"": 18, "ai.onnx.ml": 3}
    return skl2onnx.to_onnx(
        estimator.fit(x[:80], y if y is None else y[:80]), x[:1], target_opset=opsets
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=name)
def test_classifier(estimator, target):
    check_model(exported(estimator, X, TARGETS[target]), [X])


@pytest.mark.parametrize("estimator", OTHERS, ids=name)
def test_regressor_or_transformer(estimator):
    check_model(exported(estimator, X, NUMBER), [X])


def test_missing_values():
    check_model(exported(make_pipeline(SimpleImputer(), svm.SVR()), GAPS, NUMBER), [GAPS])


@pytest.mark.parametrize("encoder", [preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder])
def test_categories(encoder):
    x = np.stack([TARGETS["named"], TARGETS["named"][::-1]], 1).astype(object)
    check_model(exported(encoder(), x), [x])


TEXTS = strings(["The cat sat, the CAT ran.", "A dog; a naïve dog's cat", "", "ran ran ran far"])


@pytest.mark.parametrize(
    "vectorizer",
    [CountVectorizer(ngram_range=(1, 3)), TfidfVectorizer(ngram_range=(1, 2), stop_words=["the"])],
    ids=name,
)
def test_text(vectorizer):
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression())
    model = skl2onnx.to_onnx(
        pipeline.fit(TEXTS, ["a", "b", "a", "b"]),
        initial_types=[("text", data_types.StringTensorType([None]))],
        options={type(vectorizer): {"locale": "C.UTF-8"}},
    )
    expected = run_onnxruntime(model, [TEXTS])
    assert_same(as_outputs(onnx_fx.load(model)(TEXTS)), expected)
    compiled = torch.compile(onnx_fx.load(model), backend="eager")
    assert_same(as_outputs(compiled(TEXTS)), expected)


def test_dicts():
    rows = [{"a": 1.0, "b": 2.0}, {"c": 3.0}]
    held = data_types.DictionaryType(
        data_types.StringTensorType([]), data_types.FloatTensorType([])
    )
    model = skl2onnx.to_onnx(DictVectorizer().fit(rows), initial_types=[("row", held)])
    check_model(model, rows[:1])


@pytest.mark.parametrize("target", ["two", "three", "number"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosting(library, target):
    kind, y = ("Regressor", NUMBER) if target == "number" else ("Classifier", TARGETS[target])
    if library == "xgboost":
        estimator = getattr(xgboost, f"XGB{kind}")(n_jobs=1, **FEW).fit(GAPS, y)
    else:
        small = {"min_child_samples": 3, "min_data_per_group": 3, "n_jobs": 1, "verbose": -1}
        estimator = getattr(lightgbm, f"LGBM{kind}")(**small, **FEW)
        estimator.fit(GAPS, y, categorical_feature=[3])
    convert = getattr(onnxmltools, f"convert_{library}")
    check_model(convert(estimator, initial_types=[("x", FloatTensorType([None, 4]))]), [GAPS])


def test_tied_votes_are_broken_as_onnxruntime_does():
    noise = RNG.permutation(TARGETS["two"])
    model = exported(ensemble.RandomForestClassifier(30, random_state=0), X, noise)
    x = np.random.default_rng(1).normal(size=(40, 4)).astype(np.float32)
    expected = run_onnxruntime(model, [x])
    assert any(abs(row[1] - 0.5) < 1e-5 for row in expected[1])
    assert_same(as_outputs(onnx_fx.load(model)(*to_torch([x]))), expected)


def cases(*words):
    return [case for case in CASES if any(word in case for word in words)]


@pytest.mark.parametrize("case", cases("category", "tree_ensemble", "forest"))
def test_case_under_dynamo(case):
    check_case(torch.compile(onnx_fx.load(model_path(case)), backend="eager"), case)


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("skl2onnx", "category", "tree_ensemble", "bidaf"))
def test_case_under_inductor(case):
    check_case(torch.compile(onnx_fx.load(model_path(case))), case)
