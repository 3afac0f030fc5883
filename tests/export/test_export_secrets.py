"""No secret gets into an exported script, its files, or what xspawn shows."""

import pytest

from export.scripts import python

SECRET = "madeupPw456"
ENVIRONMENT = {
    "PGPASSWORD": SECRET,
    "DATABASE_URL": f"postgresql://me:{SECRET}@db.invalid/x",
    "WAREHOUSE": "quietmeadow",
    "DEPOT": "sleepyvalley",
    "CODE": "90817263",
}
PEM = f"-----BEGIN PRIVATE KEY-----\nMIIE{SECRET}AAAA\n-----END PRIVATE KEY-----\n"
FILES = {
    "k.txt": "fromfile77Xy\n",
    "words.txt": "plainlittlewords\n",
    "id.pem": PEM,
    "conf.json": '{"host": "h", "login": "fromfile77Xy"}',
    "conf.ini": "[db]\nlogin = fromfile77Xy\n",
    ".env": "SERVICE=fromfile77Xy\n",
    "vault.py": "def fetch(): return open('k.txt').read().strip()\ndef depot(): return __import__('os').environ['DEPOT']",
    "creds.txt": "alice\nplainlittlewords\n",
    "site.json": '{"login": "plainlittlewords"}',
    "settings.py": "SNOW = 'fromfile77Xy'",
}
HIDDEN = [
    SECRET,
    "quietmeadow",
    "QUIETMEADOW",
    "sleepyvalley",
    "90817263",
    "fromfile77Xy",
    "plainlittlewords",
    "typed99inCell",
    "bWU6bWFkZXVw",
]
CONFIG = "@dataclasses.dataclass\nclass Config:\n    login: str\n    rate: float = 0\n"

# Each binds `x`, and the script must give the same.
READ_THE_SAME_WAY = [
    "x = os.environ['PGPASSWORD']",
    "x = os.getenv('WAREHOUSE', 'none')",
    "x = os.environ['DATABASE_URL'].split('@')",
    "x = {'user': 'me', 'auth': os.environ['PGPASSWORD'], 'n': random.random()}",
    "x = os.environ['WAREHOUSE'].encode()",
    "x = f\"host=db pw={os.environ['PGPASSWORD']} run={random.random()}\"",
    "x = base64.b64encode(('me:' + os.environ['PGPASSWORD']).encode())",
    CONFIG + "x = Config(os.environ['PGPASSWORD'])",
    "x = open('k.txt').read().strip()",
    "with open('words.txt') as file:\n    x = file.read()",
    "x = pathlib.Path('id.pem').read_text()",
    "x = pathlib.Path('k.txt').read_bytes()",
    "conf = json.load(open('conf.json'))\nx = conf['login']",
    "parser = configparser.ConfigParser()\nparser.read('conf.ini')\nx = parser['db']['login']",
    "import vault\nx = vault.fetch()",
    "import vault\nx = ['me ' + vault.depot(), random.random()]",
    "x = [os.environ['CODE'], random.random()]",
    "copy = os.environ.copy()\nx = copy['DE' + 'POT'], random.random()",
    "for line in open('.env'):\n    name, text = line.strip().split('=')\n    os.environ[name] = text\nx = os.environ['SERVICE']",
]
# These can be neither repeated nor saved.
REFUSED = [
    CONFIG + "x = Config(os.environ['PGPASSWORD'], random.random())",
    "x = [os.environ['WAREHOUSE']] + [random.random() for _ in range(300)]",
    "x = open('k.txt').read().strip()\nos.remove('k.txt')",
    "x = open('words.txt').read()\nos.remove('words.txt')",
    "x = json.load(open('conf.json'))\nos.remove('conf.json')",
    "x = [os.environ['WAREHOUSE'].upper(), random.random()]",
    "x = [open('creds.txt').read().split(), random.random()]",
    "x = types.SimpleNamespace(k=open('words.txt').read(), n=random.random())",
    "x = !cat words.txt",
    "import settings\nx = [settings.SNOW, random.random()]",
    "def x():\n    # token = 'typed99inCell'\n    pass",
    "x = types.SimpleNamespace(password='typed99inCell')",
    "def x(): return dict(api_key='typed99inCell')",
    "def x(): return 'mysql://root:typed99inCell@db.invalid'",
]


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    from harness import Kernel

    with Kernel(tmp_path_factory.mktemp("vault"), env=ENVIRONMENT) as kernel:
        yield kernel


def attempt(kernel, cell, options=""):
    for old in kernel.folder.glob("out*/*"):
        old.unlink()
    (kernel.folder / "out.py").unlink(missing_ok=True)
    for name, text in FILES.items():
        (kernel.folder / name).write_text(text)
    kernel.run("%reset -f")
    kernel.run("import base64, configparser, dataclasses, json, os, pathlib, random, types, xspawn")
    kernel.run(cell)
    kernel.run("def f(): return x")
    out = kernel.attempt(f"xspawn.export(f, 'out.py'{options})")
    written = [
        each for each in kernel.folder.rglob("*") if "out" in str(each.relative_to(kernel.folder))
    ]
    everything = out.text.encode() + b"".join(
        each.read_bytes() for each in written if each.is_file()
    )
    assert [each for each in HIDDEN if each.encode() in everything] == [], everything.decode(
        errors="replace"
    )
    return out


@pytest.mark.parametrize("cell", READ_THE_SAME_WAY)
def test_what_was_read_is_read_the_same_way(vault, monkeypatch, cell):
    out = attempt(vault, cell)
    assert out.error is None, out.text
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    assert python(vault.folder, "out.py") == vault.run("print(f())").streams
    vault.run("os.environ.pop('SERVICE', None);")
    unchecked = attempt(vault, cell, ", check=False")
    vault.run("os.environ.pop('SERVICE', None);")
    assert unchecked.error in (None, "NotExported"), unchecked.text


@pytest.mark.parametrize("cell", REFUSED)
def test_a_secret_with_no_other_way_is_refused_by_name(vault, cell):
    out = attempt(vault, cell)
    assert out.error == "NotExported" and "`x` (from cell" in out.text and "secret" in out.text
    assert not (vault.folder / "out.py").exists()


@pytest.mark.parametrize(
    "cell",
    [
        "API_KEY = 'typed99inCell'\nx = API_KEY",
        "os.environ['API_KEY'] = 'typed99inCell'\nx = os.environ.get('API_KEY')",
    ],
)
def test_a_typed_secret_is_left_for_the_environment(vault, monkeypatch, cell):
    out = attempt(vault, cell)
    vault.run("os.environ.pop('API_KEY', None);")
    assert "API_KEY" in out.text and out.error is None, out.text
    python(vault.folder, "out.py", code=2 if "environ" in cell else 1)
    monkeypatch.setenv("API_KEY", "given")
    assert python(vault.folder, "out.py") == "given\n"


def test_a_draw_that_was_added_to_a_configuration_does_not_copy_the_rest(vault):
    out = attempt(vault, "x = json.load(open('site.json'))\nx['run'] = random.random()")
    assert out.error is None and "x['run'] = 0." in (vault.folder / "out.py").read_text()
    assert python(vault.folder, "out.py") == vault.run("print(f())").streams


def test_a_secret_in_a_launchs_arguments_becomes_a_required_option(vault):
    attempt(vault, "x = 1")
    vault.run("def f(given): pass\nxspawn.launch(f, [open('words.txt').read()], nprocs=1)")
    told = vault.run("xspawn.export(f, 'out.py')").text
    assert "--given GIVEN" in told
    assert "plainlittlewords" not in told + (vault.folder / "out.py").read_text()


def test_words_that_only_sound_like_secrets_stay(vault):
    cell = "pad_token, key, sort_key = '<pad>', 'feature_01', 'created_at'\npassword_column = 'pw_hash'\nx = pad_token, key, sort_key, password_column, {'token': 'Washington'}"
    assert attempt(vault, cell).error is None
    assert 'environ["' not in (vault.folder / "out.py").read_text()


def test_explain_and_debug_mask_secrets(start_kernel):
    kernel = start_kernel(env=ENVIRONMENT)
    (kernel.folder / "k.txt").write_text("fromfile77Xy" * 9)
    (kernel.folder / "words.txt").write_text(FILES["words.txt"])
    (kernel.folder / "tools.py").write_text("LOGIN = None")
    kernel.run(
        "import tools\ntools.LOGIN = dict(password='typed99inCell')\nline = open('k.txt').read()"
    )
    kernel.run("""
        def f():
            url, place, held, login, n = os.environ["DATABASE_URL"], os.environ["WAREHOUSE"], line, tools.LOGIN, 41
            own = open("words.txt").read()
            raise ValueError(f"cannot reach {url}")
    """)
    kernel.attempt("mp.get_context('spawn').Pool(1).apply(f)")
    shown = kernel.run("%xspawn debug").text + kernel.run("xspawn.explain(f)").text
    assert "41" in shown and "tools.LOGIN" in shown and "***" in shown
    assert [each for each in HIDDEN if each in shown] == [], shown


def test_the_list_of_jobs_masks_secrets(xspawn, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", SECRET)
    xspawn.write("job.py", "import os\nraise ValueError(os.environ['PGPASSWORD'])")
    words = (
        "--hub-token",
        "typed99inCell",
        "--db=mysql://root:fromfile77Xy@db.invalid",
        "--rate",
        "0.125",
    )
    xspawn("wait", xspawn.detach("job.py", *words), code=1)
    shown = xspawn("jobs", "--json").stdout + xspawn("jobs").stdout
    assert "--rate 0.125" in shown and [each for each in HIDDEN if each in shown] == [], shown


def test_an_extracted_module_is_private(kernel):
    kernel.run("def f(): return 1\nxspawn.extract(f, to='kept')")
    files = list((kernel.folder / "kept").rglob("*"))
    assert len(files) > 3 and [each for each in files if each.stat().st_mode & 0o077] == []
