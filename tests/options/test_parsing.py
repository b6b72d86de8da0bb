import re
from dataclasses import FrozenInstanceError, dataclass
from pathlib import Path
from typing import Literal

import pytest
from support.scripts import SEARCH, TEXT, import_script

from byolkit.core.atomic import write_whole
from byolkit.core.options import AdamOptions, fill, option, parse_options
from byolkit.core.options.config_file import CONFIG_VERSION, dump_config, read_config
from byolkit.jobs.tf.options import LabelledDataOptions


@dataclass(frozen=True)
class Options(AdamOptions):
    name: str | None = option(None, "A name, 100% optional.")
    pooling: Literal["mean", "first"] = option("mean", "Pooling.")
    added_by_a_user: float = 0.5
    learning_rate: float = 1e-3

    usual_options = ("seed", "name")


def parse(*words, config=None, encoding="utf-8"):
    if config is not None:
        Path("c.yaml").write_bytes(config.encode(encoding))
        words = ("--config", "c.yaml", *words)
    return parse_options(Options, words)


def test_flags_win_over_the_config_and_the_config_over_defaults():
    options = parse("--seed", "3", config="seed: 2\nweight_decay: 0.5")
    assert (options.seed, options.weight_decay, options.learning_rate) == (3, 0.5, 1e-3)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--max-steps 7", "max_steps", 7),
        ("--max_steps=1e3", "max_steps", 1000),
        ("--name=a-b", "name", "a-b"),
        ("--dataloader_drop_last", "dataloader_drop_last", True),
        ("--dataloader-drop-last --seed 1", "dataloader_drop_last", True),
        ("--do_train false", "do_train", False),
        ("--report_to wandb tensorboard", "report_to", ("wandb", "tensorboard")),
        ("--report_to wandb,tensorboard", "report_to", ("wandb", "tensorboard")),
        ("--report_to none", "report_to", ()),
        ("--added_by_a_user 2", "added_by_a_user", 2.0),
    ],
)
def test_ways_to_write_a_flag(words, name, value):
    assert getattr(parse(*words.split()), name) == value


@pytest.mark.parametrize("words", ["null", "None", "", "a, b"])
def test_the_users_own_words_are_never_taken_for_no_value(words):
    flags = ["--index_dir", "index", "--query", words]
    assert parse_options(import_script(SEARCH).SearchOptions, flags).query == words
    flags = ["--index_dir", "index", "--corpus_file", __file__, "--query_prompt", words]
    assert parse_options(import_script(SEARCH).IndexOptions, flags).query_prompt == words


def test_a_class_may_be_called_none_or_have_two_words():
    names = ("none", "mild", "very bad")
    assert parse_options(LabelledDataOptions, ["--label_names", *names]).label_names == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_is_read_by_the_options_types(encoding):
    config = "---\r\n# café\r\nlearning_rate: 1e-4\r\nName: 007\r\nmax-steps:\r\n"
    config += "report_to: [TensorBoard]\r\n"
    options = parse(config=config, encoding=encoding)
    assert (options.learning_rate, options.name, options.max_steps) == (1e-4, "007", None)
    assert options.report_to == ("tensorboard",)


@pytest.mark.parametrize(
    ("words", "config", "expected"),
    [
        ("--learning_rat 1", None, "unknown flag --learning_rat. Did you mean --learning_rate?"),
        ("--num_processes 2", None, "before the script's name"),
        ("--bf16", None, "--mixed_precision bf16"),
        ("stray", None, "'stray' follows no flag"),
        ("--seed", None, "--seed"),
        ("--learning_rate -1", None, "--learning_rate: -1.0 is impossible: it must be above 0"),
        ("--learning_rate nan", None, "not a finite number"),
        ("--max_steps 1.5", None, "not a whole number"),
        ("--adam_beta1 1", None, "at least 0 and below 1"),
        ("--pooling max", None, "not one of mean, first"),
        ("--do_train maybe", None, "neither true nor false"),
        ("--metric_for_best_model spread", None, "eval_spread:min or eval_spread:max"),
        ("--config missing.yaml", None, "missing.yaml: No such file"),
        ("", "seed: 1\nsed: 2", "c.yaml, line 2: unknown key 'sed'. Did you mean seed?"),
        ("", "seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("", "learning_rate: 0,1", "line 1: learning_rate: '0,1' is not a number (write decimals"),
        ("", "seed: [1, 2]", "one value"),
        ("", "seed:\n  a: 1", "do not nest"),
        ("", "seed: 1\n  b: [", "line 2: not YAML"),
        ("", "format_version: 99", "newer format version"),
        ("", "format_version: new", "must be a whole number"),
        ("", "- seed", "not a list of options"),
        ("", "seed: " + "[" * 100_000, "nested too deeply"),
        ("", "# padding\n" * 200_000, "longer than a config may be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gives_one_message_and_status_2(words, config, expected, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(*words.split(), config=config)
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert expected in message
    assert message.count("\n") == 1


def test_help_shows_the_usual_options_first_and_the_scripts_own_defaults(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    shown = capsys.readouterr().out
    assert re.findall(r"^  --(\w+)", shown, re.M)[:4] == ["config", "seed", "name", "pooling"]
    assert "The peak learning rate. Default: 0.001." in " ".join(shown.split())


@dataclass(frozen=True)
class Layered(AdamOptions):
    train_file: str | None = option(None, "Data.", may_change=True)
    learning_rate: float = option(None)
    num_train_epochs: float = option(None)

    @property
    def has_data(self):
        return bool(self.train_file)


def test_layers_merge_in_order_and_a_recipe_fills_only_what_is_open():
    demo = {"seed": 1, "weight_decay": 0.1, "adam_beta1": 0.1, "adam_beta2": 0.1}
    stored = {"weight_decay": 0.2, "adam_beta1": 0.2, "num_train_epochs": 7, "max_steps": 9}
    write_whole(Path("run/config.yaml"), dump_config(stored))
    Path("run/checkpoint-1").mkdir()
    words = ["--output_dir", "run", "--adam_beta1", "0.3"]
    options = fill(parse_options(Layered, words, demo=demo), learning_rate=5, num_train_epochs=2)
    assert (options.seed, options.weight_decay, options.adam_beta1) == (1, 0.2, 0.3)
    assert (options.learning_rate, options.num_train_epochs, options.max_steps) == (5, 7, None)
    assert parse_options(Layered, ["--train_file", "a"], demo=demo).seed == 42
    with pytest.raises(FrozenInstanceError):
        options.seed = 3


def test_only_a_runs_own_config_is_taken_for_an_earlier_releases():
    old = "mlm_probability: 0.15\nbyol_weight: 1\nadam_epsilon: 1e-8\nsave_minutes: 15\n"
    options = import_script(TEXT).Options
    for name in ("config.yaml", "run/config.yaml", "run/environment.json"):
        write_whole(Path(name), old)
    assert "num_neighbors" not in read_config(Path("config.yaml"), options)
    assert read_config(Path("run/config.yaml"), options)["num_neighbors"] == 0


@pytest.mark.parametrize("version", range(1, CONFIG_VERSION + 1))
def test_every_version_so_far_is_read_through_the_jobs_own_migration(version):
    @dataclass(frozen=True)
    class Migrating(Options):
        @classmethod
        def migrate_config(cls, values, version):
            return {"name": f"from {version}", **super().migrate_config(values, version)}

    Path("c.yaml").write_text(f"format_version: {version}\nseed: 1\n")
    added = {"name": f"from {version}"} if version < CONFIG_VERSION else {}
    assert read_config(Path("c.yaml"), Migrating) == {"seed": 1, **added}
