"""All uses of private APIs, one module per dependency. `tests/compat` checks them against the installed versions."""
