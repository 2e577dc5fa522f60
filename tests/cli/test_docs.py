"""Runs the `bash` and `python` blocks of the docs, on generated data and with tiny models."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys

from selftrain_det import api
from selftrain_det.cli.parser import build_parser
from selftrain_det.config.keys import KEYS
from selftrain_det.structures import results
from support import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    format_overrides,
    import_documented_plugin,
    run_cli,
    start_cli_process,
)

PAGES = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "docs/data.md"]
PAGES += sorted(set(REPOSITORY_ROOT.glob("docs/*.md")) - set(PAGES))
REFERENCE_PAGE = REPOSITORY_ROOT / "docs/reference.md"


def build_test_arguments(command, index, training_overrides):
    """Return the arguments of `command`, with overrides that shorten its run."""
    command = command.replace("python tools/train_net.py", "selftrain-det train")
    program, *arguments = shlex.split(command.replace("--num-gpus 2", ""), comments=True)
    assert program == "selftrain-det"
    short_run_overrides = {
        "SOLVER.MAX_ITER": 2,
        "SOLVER.IMS_PER_BATCH": 2,
        "MODEL.BACKBONE.ARCH": "test_resnet",
    }
    if arguments[0] == "fit":
        init_overrides = (
            {} if "MODEL.BACKBONE.INIT" in arguments else {"MODEL.BACKBONE.INIT": "random"}
        )
        return arguments + format_overrides(
            short_run_overrides | init_overrides | {"SELFTRAIN.MAX_ITER": 2}
        )
    if arguments[0] == "pretrain":
        return arguments + format_overrides(short_run_overrides)
    if arguments[0] == "train" and "OUTPUT_DIR" in arguments:
        return arguments + format_overrides(short_run_overrides | {"SELFTRAIN.THRESHOLD": 0})
    if arguments[0] == "train":
        return arguments + format_overrides(
            training_overrides | TINY_OVERRIDES | {"OUTPUT_DIR": f"train{index}"}
        )
    return arguments


def test_documented_commands_run(
    shapes_directory, training_overrides, teacher_directory, tmp_path, monkeypatch
):
    for page in PAGES:
        directory = shutil.copytree(shapes_directory, tmp_path / page.stem)
        monkeypatch.chdir(directory)
        shutil.copy("labeled.json", "labels.json")
        shutil.copy("val/0000.jpg", "photo.jpg")
        if "--output run" not in (text := page.read_text()):
            shutil.copytree(teacher_directory, "run")
        for language, block in re.findall(r"(?s)```(bash|python)\n(.*?)```", text):
            if block.startswith("# my_plugin.py"):
                import_documented_plugin()
                continue
            if language == "python":
                exec(block, {})
                continue
            for index, line in enumerate(block.replace("\\\n", " ").splitlines()):
                run_cli(*build_test_arguments(line, index, training_overrides))
    assert (tmp_path / "architecture/center_scores/results.json").is_file()
    assert (tmp_path / "README/model.onnx").is_file()
    assert (tmp_path / "architecture/rotation/backbone.safetensors").is_file()


def test_config_reference_is_current():
    script = REPOSITORY_ROOT / "tools/write_config_reference.py"
    # In a new process, because other tests register keys.
    code = f"import runpy; print(runpy.run_path({str(script)!r})['format_page'](), end='')"
    expected = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert (REPOSITORY_ROOT / "docs/config.md").read_text() == expected, f"Run {script}"
    assert [
        name for name, key in KEYS.items() if not key.description and "CENTER" not in name
    ] == []


def test_cli_imports_a_plugin_file(training_overrides, tmp_path):
    page = (REPOSITORY_ROOT / "docs/architecture.md").read_text()
    (tmp_path / "my_plugin.py").write_text(re.search(r"(?s)# my_plugin.py\n(.*?)```", page)[1])
    overrides = {"MODEL.META_ARCHITECTURE": "CenterDetector", "MODEL.CENTER.SIZE_WEIGHT": -1}
    arguments = "--config-file", "demo", *format_overrides(training_overrides | overrides)
    process = start_cli_process("train", "--import", tmp_path / "my_plugin.py", *arguments)
    assert "SIZE_WEIGHT is -1, but it must be a number, at least 0" in process.communicate()[1]


def collect_command_options(parser, prefix=""):
    """Map each command, such as "labels show", to its long options."""
    subparsers = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
    if not subparsers:
        return {prefix.strip(): set(parser._option_string_actions) - {"-h", "--help"}}
    return {
        command: options
        for name, subparser in subparsers[0].items()
        for command, options in collect_command_options(subparser, f"{prefix} {name}").items()
    }


def test_reference_lists_every_command_with_its_options():
    usages = re.findall(
        r"(?m)^selftrain-det ((?:[a-z]+ )+)(.*(?:\n .*)*)", REFERENCE_PAGE.read_text()
    )
    documented = {
        command.strip(): {"--quiet", "--debug", "--import", *re.findall(r"--[a-z-]+", usage)}
        for command, usage in usages
    }
    assert documented == collect_command_options(build_parser())


def test_reference_lists_every_function_with_its_signature():
    page = REFERENCE_PAGE.read_text().replace('"', "'")
    for name in api.__all__:
        signature = inspect.signature(getattr(api, name))
        parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        assert f"`{name}{inspect.Signature(parameters)}`" in page


def test_reference_lists_every_key_of_the_results():
    section = REFERENCE_PAGE.read_text().partition("## results.json")[2]
    schemas = results.TrainingResults, results.Verdict, results.BaselineComparison
    keys = {key for schema in schemas for key in schema.__annotations__}
    assert keys <= set(re.findall(r"[`.](\w+)`", section))


def list_anchors(page):
    """Return the fragment identifiers that GitHub derives from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_link_targets_exist():
    broken_links = []
    for page in {*PAGES, *REPOSITORY_ROOT.glob("*.md"), REPOSITORY_ROOT / "datasets/README.md"}:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
