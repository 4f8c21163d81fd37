import pytest

# pytest rewrites assertions only in test modules, unless a package is registered before its import.
pytest.register_assert_rewrite("tests.helpers")
