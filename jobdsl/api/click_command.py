"""The Click command class of the CLI and the magics. It imports nothing else, so that commands start quickly."""

import click


class Command(click.Command):
    """A command that, if it has the option `arguments`, passes the words after `--` to that option."""

    def parse_args(self, context: click.Context, tokens: list[str]) -> list[str]:
        """Parse `tokens`. A variadic argument would also accept a stray word without `--`, as in `--on mon fri`."""
        if "--" in tokens and any(parameter.name == "arguments" for parameter in self.params):
            index = tokens.index("--")
            tokens = [*tokens[:index], *(f"--argument={token}" for token in tokens[index + 1 :])]
        return super().parse_args(context, tokens)
