"""`kilnlm.setting`, with which a plugin declares a setting of its own."""

import keyword

from kilnlm.messages import UserError
from kilnlm.settings.fields import declared_key
from kilnlm.settings.keys import KEYS, PLAINLM_ONLY, Settings
from kilnlm.settings.registry import importing_built_in_layer, register

# Names that a plugin's setting can't have, because config files, reports or Resolved use them.
TAKEN = ("own", "variants", "job_numbers", "config", "job_idx", "data", "last_step", "is_due", "rows_at", "rows_in")


def setting(
    name: str,
    default: bool | int | float | str | None,
    help: str,
    model: bool = False,
    low: float | None = None,
    high: float | None = None,
    type: type | None = None,
) -> None:
    """Declare a setting, which is then read as `cfg.<name>`. Pass `model=True` if it shapes the parameters.

    It has the type of its default. If the default is None, `type` gives the type, and the setting may be null.
    """
    if importing_built_in_layer():
        return
    key = declared_key(name, default, help, model, low, high, type)
    if not name.isidentifier() or keyword.iskeyword(name) or name != name.lower() or name.startswith("_"):
        raise UserError(f"a setting needs a name in lower case that can follow `cfg.`, not {name!r}")
    if name in KEYS or name in PLAINLM_ONLY or name in TAKEN or hasattr(Settings, name):
        raise UserError(f"kilnlm has the name {name} already: choose another for the setting, such as plugin_{name}")
    register("setting", name, key)
