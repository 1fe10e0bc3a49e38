import pytest


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a file, and returns its path."""

    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def table(save):
    """Writes columns as a CSV file. Short ones repeat, and y is added unless it is given."""

    def table(rows=20, separator=",", **columns):
        columns.setdefault("y", ["a", "b"])
        lines = [
            separator.join(str(values[row % len(values)]) for values in columns.values())
            for row in range(rows)
        ]
        return save("\n".join([separator.join(columns), *lines]) + "\n")

    return table
