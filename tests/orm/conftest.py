import pytest
from django.db import connection

from tests.testapp import rare

from .world import World


@pytest.fixture(autouse=True)
def _local_hits(roomy_lease):
    pass


@pytest.fixture
def world():
    return World()


@pytest.fixture(scope="module")
def rare_tables(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock(), pytest.MonkeyPatch.context() as patch:
        for model in rare.MODELS:  # Or they would get no constraints.
            patch.setattr(model._meta, "managed", True)
        with connection.schema_editor() as editor:
            for model in rare.MODELS:
                editor.create_model(model)
    yield
    with django_db_blocker.unblock(), connection.schema_editor() as editor:
        for model in reversed(rare.MODELS):
            editor.delete_model(model)
