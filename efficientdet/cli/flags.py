"""Command-line flags, made from the settings."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from efficientdet.config import parsers
from efficientdet.config.generate_docs import default_text
from efficientdet.config.project import load_settings
from efficientdet.config.settings import OPTIONS
from efficientdet.errors import InputError

DATA_SETTINGS = ("data", "project_name", "data_path", "train_set", "val_set", "test_set", "obj_list", "cache_dir")


class Parser(argparse.ArgumentParser):
    """Takes `_` or `-` in flags, never abbreviates them, and fails with one message."""

    def __init__(self, verb: str, description: str | None) -> None:
        super().__init__(
            f"efficientdet {verb}", "%(prog)s [options]", description, allow_abbrev=False,
            formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=34),
        )  # fmt: skip
        self._groups: dict[str, argparse._ArgumentGroup] = {}
        self._switches: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def group(self, title: str) -> argparse._ArgumentGroup:
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        return self._groups[title]

    def add_switch(self, group: str, flag: str, help: str, default: Any = False) -> None:
        """A boolean flag, which stands bare or takes True or False."""
        self._switches.add(flag)
        self.group(group).add_argument(
            flag, nargs="?", type=argument_type(parsers.boolean), default=default, metavar="BOOL", help=help
        )

    def add_project(self, purpose: str = "The project") -> None:
        self.group("Data").add_argument(
            "-p", "--project", metavar="NAME|FILE",
            help=f"{purpose}: a YAML file, or the name of one in projects/ or configs/, or shapes or coco.",
        )  # fmt: skip

    def add_settings(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.add_setting(key, OPTIONS[key].group, f"{OPTIONS[key].help} (default: {default_text(key)})")

    def add_setting(self, key: str, group: str, help: str) -> None:
        """For a verb that describes a setting in its own words."""
        option, help = OPTIONS[key], help.replace("%", "%%")
        if option.parse is parsers.boolean:
            self.add_switch(group, f"--{key}", help, argparse.SUPPRESS)
        elif option.parse is not parsers.mapping:
            optional: dict[str, Any] = {"nargs": "?", "const": True} if key == "resume" else {}
            self.group(group).add_argument(
                *filter(None, [option.short, f"--{key}"]), default=argparse.SUPPRESS, metavar=option.metavar,
                help=help, **optional,
            )  # fmt: skip

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        spelled = list(words)
        for place, word in enumerate(words):
            if word == "--":
                break
            if word.startswith("--"):
                name, equals, value = word[2:].partition("=")
                flag = "--" + name.replace("-", "_")
                self._require_known(flag)
                following = words[place + 1].lower() if place + 1 < len(words) else ""
                bare = flag in self._switches and not equals and following not in parsers.BOOLEAN_WORDS
                spelled[place] = f"{flag}=True" if bare else flag + equals + value
        return self.parse_intermixed_args(spelled)

    def _require_known(self, flag: str) -> None:
        if flag not in self._option_string_actions:
            nearest = difflib.get_close_matches(flag, self._option_string_actions, 1)
            self.error(f"unknown flag {flag}" + (f" (did you mean {nearest[0]}?)" if nearest else ""))


def argument_type(parse: parsers.Parser) -> parsers.Parser:
    """One of the settings' parsers, for a flag that is not a setting."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"cannot be {text!r}: {error}") from None

    return convert


def flag_settings(args: argparse.Namespace, *, but: Iterable[str] = ()) -> dict[str, Any]:
    """The flags that are settings, as they were typed. `but` names flags that mean something else for this verb."""
    return {key: value for key, value in vars(args).items() if key in OPTIONS and key not in but}


def requested_settings(args: argparse.Namespace, *, but: Iterable[str] = ()) -> dict[str, Any]:
    """The parsed settings of the flags and the project."""
    return load_settings(args.project, flag_settings(args, but=but))
