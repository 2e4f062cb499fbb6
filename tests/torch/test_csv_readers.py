"""The examples' CSV files, as people save them: the clean result, or the line named."""

import runpy

import pytest

from beer_flwr.errors import ConfigError
from tests.support.processes import ROOT

read_examples = runpy.run_path(ROOT / "clients/finetune_client/labelled_texts.py")["read_examples"]
read_table = runpy.run_path(ROOT / "clients/numpy_client/measurements.py")["read_table"]

LABELS = ["billing", "login"]


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffLabel, Text\r\nLogin ,"café, please"\r\n\r\n',
        "text;label\ncafé, please;login\n",
        "text\tlabel\tnote\ncafé, please\tlogin\tnew\n",
        'Tickets,,\n,,\ntext,label,\n,,\n  \n"café, please",login,\n,,\n',
    ],
)
def test_texts(file, content):
    assert read_examples(file(content), LABELS) == [("café, please", 1)]


def test_a_text_may_have_several_lines_and_quotes(file):
    path = file('text,label\n"a, b\n""c""",login\n5" disk,billing\n')
    assert read_examples(path, LABELS) == [('a, b\n"c"', 1), ('5" disk', 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nhello,logn\n", "line 2: 'logn'.*Did you mean 'login'"),
        ('text,label\na,login\n"b,login\nc,login\n', "line 3: it is not valid CSV"),
        ('text,label\n"b,login\n"c",login\n', "line 2: it is not valid CSV"),
        ('text,label\n"b,login\nc is 5",login\n', "line 2: its text runs on"),
        ("label,text\nlogin,hello, you\n", "line 2: it has more cells"),
        ("label,text,\nlogin,hello, you\n", "line 2: it has more cells"),
        ("text,label\n,login\n", "line 2: it has no text"),
        ("hello,login\n", "must begin with"),
        ("", "must begin with"),
        ("text,label\n", "no examples"),
        (b"text,label\ncaf\xe9,login\n", "UTF-8"),
    ],
)
def test_doubtful_texts(file, content, message):
    with pytest.raises(ConfigError, match=message):
        read_examples(file(content), LABELS)


@pytest.mark.parametrize(
    "content",
    [
        "1,2.5\n-3,4e1",
        "\ufeffx 1,target\r\n1, 2.5\r\n,\r\n-3,40,\r\n",
        'Attic;\n"x";"y"\n"1";"2.5"\n\n-3;40\n',
        "# from the attic, in May\n1\t2.5\n-3\t40\n",
    ],
)
def test_measurements(file, content):
    assert read_table(file(content)).tolist() == [[1, 2.5], [-3, 40]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n#N/A,3\n", "line 2: '#N/A' is not a number"),
        ("#DIV/0!,3\n1,2\n", "line 1: '#DIV/0!' is not a number"),
        ("#N/A,#N/A\n1,2\n", "line 1: '#N/A' is not a number"),
        ("x,y\n1,nan\n", "line 2: 'nan' is not a number"),
        ("1;2,5\n", "line 1: '2,5' is not a number"),
        ("1,2,3\n1,,3\n", "line 2: '' is not a number"),
        ("1,2,3\n\n1,2\n", "line 3: it has 2 cells, and line 1 has 3"),
        (",x,y\n0,1,2\n", "line 1: a column has no name"),
        ('1,2\n"3,4\n5,6\n', "line 2: it is not valid CSV"),
        ("target,x\n1,2\n", "line 1: the target must be the last"),
        ("1\n2\n", "one column"),
        ("x,y\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_doubtful_measurements(file, content, message):
    with pytest.raises(ConfigError, match=message):
        read_table(file(content))
