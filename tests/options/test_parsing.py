from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from byolkit.options import AdamOptions, option, parse_options


@dataclass
class Options(AdamOptions):
    name: str | None = option(None, "A name, 100% optional.")
    pooling: Literal["mean", "first"] = option("mean", "Pooling.")
    added_by_a_user: float = 0.5
    learning_rate: float = 1e-3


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_is_read_by_the_options_types(encoding):
    config = (
        "---\r\n# café\r\nlearning_rate: 1e-4\r\nName: 007\r\nmax-steps:\r\nreport_to: [a, b]\r\n"
    )
    options = parse(config=config, encoding=encoding)
    assert (options.learning_rate, options.name, options.max_steps) == (1e-4, "007", None)
    assert options.report_to == ("a", "b")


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
        ("--config missing.yaml", None, "no file missing.yaml"),
        ("", "seed: 1\nsed: 2", "c.yaml, line 2: unknown key 'sed'. Did you mean seed?"),
        ("", "seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("", "learning_rate: 0,1", "line 1: learning_rate: '0,1' is not a number (write decimals"),
        ("", "seed: [1, 2]", "one value"),
        ("", "seed:\n  a: 1", "do not nest"),
        ("", "seed: 1\n  b: [", "line 2: not YAML"),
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


def test_help_shows_an_inherited_text_with_the_scripts_own_default(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    assert "The peak rate. Default: 0.001." in " ".join(capsys.readouterr().out.split())
