"""The two sets of tags in which models write a call's arguments one by one.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>, a line break for each space
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .calls import CLOSE


@dataclass(frozen=True, kw_only=True)
class Tags:
    """The tags around a call's name, each key and each value. Strings have no quotes, and other values are JSON."""

    name: str = ""
    name_end: str = ""
    key: str
    key_end: str
    value: str = ""
    value_end: str
    call_end: str
    pad: str = ""  # written before and after a value, and stripped from it
    spellings: Mapping[str, str] = field(default_factory=dict)  # JSON's word -> another that means the same

    @property
    def after_value(self) -> tuple[str, ...]:
        """The tags that may end a value: its own, and those that come next if the model leaves that out."""
        return tuple(dict.fromkeys((self.value_end, self.call_end, CLOSE, self.key)))

    def words(self, kind: str) -> list[str]:
        """Each way to write a value of the JSON type "null" or "boolean"."""
        words = ["null"] if kind == "null" else ["true", "false"]
        return words + [self.spellings[word] for word in words if word in self.spellings]


ARG = Tags(key="<arg_key>", key_end="</arg_key>", value="<arg_value>", value_end="</arg_value>", call_end=CLOSE)
PARAMETER = Tags(
    name="<function=",
    name_end=">",
    key="<parameter=",
    key_end=">",
    value_end="</parameter>",
    call_end="</function>",
    pad="\n",
    spellings={"null": "None", "true": "True", "false": "False"},  # some templates write these with Python's str()
)
