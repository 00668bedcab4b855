import pytest
from engine_helpers import load_components, save_images

from eyechart.config.model import ModelSettings
from eyechart.models.local.backend import TransformersBackend
from eyechart.storage.reply_store import ReplyStore


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return save_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def model_loader(tiny_checkpoint_factory):
    """A function that loads the `ModelComponents` of a family."""
    return lambda family, **settings: load_components(tiny_checkpoint_factory(family), **settings)


@pytest.fixture
def backend_factory(tiny_checkpoint_factory):
    """A function that creates the backend of a family, which runs the self-check."""
    with ReplyStore() as store:

        def create_backend(family, dtype="float32", **settings):
            return TransformersBackend(
                str(tiny_checkpoint_factory(family)), ModelSettings(dtype=dtype, **settings), store
            )

        yield create_backend
