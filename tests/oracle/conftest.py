"""Live comparisons with the reference libraries. Each module skips where they are absent."""

import functools

import pytest

FIGURES = []


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Makes a case's checkpoint once."""
    import small_models

    return functools.cache(lambda name: small_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def figure(request):
    """Notes a measurement for the end of the run."""
    return lambda what, value: FIGURES.append(f"{request.node.name}: {what} {value:.2e}")


def pytest_terminal_summary(terminalreporter):
    if FIGURES:
        terminalreporter.section("measured")
        terminalreporter.write_line("\n".join(FIGURES))
