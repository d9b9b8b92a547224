import pytest

from tests.lakehouse.tables import STORE_CLASSES, create_store


@pytest.fixture(params=STORE_CLASSES)
def table_format(request):
    return request.param


@pytest.fixture
def store(table_format):
    return create_store(table_format)
