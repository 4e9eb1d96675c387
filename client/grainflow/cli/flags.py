"""The flags that several commands share, and the parsing of their values."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.core import ParameterSource

from grainflow_protocol import needs, settings

log = logging.getLogger("grainflow")


def option(flag: str, *names: str, **details: Any) -> Callable[[Any], Any]:
    """Every flag can also be set by a variable."""
    variable = "GRAINFLOW_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **details)


def setting_of(context: click.Context, parameter: click.Parameter) -> str:
    """The variable, flag or argument that gave the value, for an error to name."""
    if context.get_parameter_source(parameter.name or "") is ParameterSource.ENVIRONMENT:
        return str(parameter.envvar)
    return parameter.opts[0] if isinstance(parameter, click.Option) else parameter.human_readable_name


def endpoint(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    setting = setting_of(context, parameter)
    try:
        return None if text is None else settings.parse_address(text, setting, binding=parameter.name == "bind")
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def duration(least_s: float, most_s: float = math.inf) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
        setting = setting_of(context, parameter)
        try:
            seconds = None if text is None else settings.parse_duration(text, setting)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if seconds is not None and not least_s <= seconds <= most_s:
            bound = f"at least {least_s:g}" if seconds < least_s else f"at most {most_s:g}"
            raise click.UsageError(f"{setting} {text!r} must be {bound} s")
        return seconds

    return parse


def size(least: int) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
        setting = setting_of(context, parameter)
        try:
            count = None if text is None else settings.parse_size(text, setting)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if count is not None and count < least:
            raise click.UsageError(f"{setting} {text!r} must be at least {least >> 20}MiB: give a unit, as in 4GiB")
        return count

    return parse


def parse_labels(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    try:
        return needs.parse_labels(texts)
    except ValueError as error:
        raise click.UsageError(f"{setting_of(context, parameter)}: {error}") from None


def address_argument(default: str | None = settings.DEFAULT_ADDRESS) -> Callable[[Any], Any]:
    return click.argument("address", envvar="GRAINFLOW_ADDRESS", default=default, required=False, callback=endpoint)


ADDRESS_HELP = "ADDRESS is host, host:port, [IPv6]:port or ssh://host, and can also be set by GRAINFLOW_ADDRESS."

insecure_option = option("--insecure", is_flag=True, help="No token and no encryption. Every end must ask for it.")


def parse_hosts(texts: Iterable[str], path: str | None, setting: str) -> list[str]:
    from grainflow.ssh import names

    try:
        return names.parse([*(names.parse(texts, setting) if texts else []), *(names.read(path) if path else [])])
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def or_hosts(command: Callable[..., None]) -> Any:
    """Lets a command with an address start hosts instead. A flag beats a variable, and then an address beats hosts."""

    @option("--hosts", metavar="NAMES", help="Start a cluster on these ssh names, as in box1,me@box2.")
    @option("--hosts-file", metavar="FILE", help="Or on those in this file, one a line.")
    @functools.wraps(command)
    def run(address: str | None, hosts: str | None, hosts_file: str | None, **arguments: Any) -> None:
        source = click.get_current_context().get_parameter_source
        typed = {name for name in ("address", "hosts", "hosts_file") if source(name) is ParameterSource.COMMANDLINE}
        if "address" in typed and len(typed) > 1:
            raise click.UsageError("give an address or hosts, and not both")
        if typed:
            address = address if "address" in typed else None
            hosts, hosts_file = hosts if "hosts" in typed else None, hosts_file if "hosts_file" in typed else None
        elif address and (hosts or hosts_file):
            log.warning("grainflow: GRAINFLOW_ADDRESS is set, so GRAINFLOW_HOSTS is not used")
            hosts = hosts_file = None
        setting = "--hosts" if typed else "GRAINFLOW_HOSTS"
        names = parse_hosts([hosts] if hosts else [], hosts_file, setting) if hosts or hosts_file else None
        command(address=address, hosts=names, **arguments)

    return run
