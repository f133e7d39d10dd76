import pytest

from tests.tuning.models import cnn, encoder, mlp, points, publish, sentences, write_csv, write_photos


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bert(tmp_path):
    return publish(encoder(), tmp_path / "bert", architectures=["BertModel"], max_position_embeddings=32)


@pytest.fixture
def resnet(tmp_path):
    return publish(cnn(), tmp_path / "resnet")


@pytest.fixture
def network(tmp_path):
    return publish(mlp(), tmp_path / "mlp")


@pytest.fixture
def tickets(tmp_path):
    return write_csv(tmp_path / "tickets.csv", "text,label", sentences(90))


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "points.csv", "a,b,label", points(120))


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")
