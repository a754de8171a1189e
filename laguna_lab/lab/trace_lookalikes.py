"""Says what a file is, if it was given as a trace and is none. This only chooses the words of an error."""

import json
import re

FROM_ARRAYS = "If it holds each token's chosen experts, load them in Python and call lab.Trace.from_arrays."
RECORD = "`laguna-lab trace MODEL FILE` records a trace."
NEEDS_HEADER = "A CSV trace needs a header with step, layer and expert."

# What a file is, by a pattern for its start. The first match counts.
BINARY_KINDS = {
    rb"\x93NUMPY": f"it is a numpy array. {FROM_ARRAYS}",
    rb"GGUF": f"it is a GGUF model. {RECORD}",
    rb'.{4}\0{4}\{"': f"it is a safetensors file. {FROM_ARRAYS}",
    rb"\x80[\x02-\x05]": f"it is a pickle. {FROM_ARRAYS}",
    rb"PAR1": f"it is a Parquet table. Save it as CSV. {NEEDS_HEADER}",
    rb"\xd0\xcf\x11\xe0": "it is an Office document. Save a spreadsheet as CSV.",
    rb"PK\x03\x04|\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd": "it is compressed. Unpack it first.",
}
TEXT_KINDS = {
    r"\s*\Z": "it is empty.",
    r"version https://": "it is a Git LFS pointer. Run `git lfs pull`.",
    r"(?i)\s*<(!doctype|html|head|\?xml)": "it is an HTML or XML page, such as a report or a failed download.",
    r'\s*\{.*"laguna-lab usage profile"': f"it is a usage profile, which counts uses but has not their order. {RECORD}",
    r'\s*[{[].*"(traceEvents|ph)"\s*:': f"it is a timeline in Chrome's trace format, for Perfetto. {RECORD}",
    r'\s*\{.*"laguna-lab ab"': f"it is the result of `laguna-lab ab`. {RECORD}",
    r'\s*(\{\s*["}]|\[\s*(["{[]|[-\d.]+\s*,))': f"it is JSON. {FROM_ARRAYS} Counts of uses are not enough.",
    r".*[\0-\x08]": f"it is neither a trace file nor text. {FROM_ARRAYS}",
}


def kind_of_file(start: bytes) -> str | None:
    """The end of a sentence, and advice. None for any other text."""
    text = start.decode(json.detect_encoding(start), "replace")
    kinds = [kind for pattern, kind in BINARY_KINDS.items() if re.match(pattern, start, re.DOTALL)]
    kinds += [kind for pattern, kind in TEXT_KINDS.items() if re.match(pattern, text, re.DOTALL)]
    return kinds[0] if kinds else None


def kind_of_zip(members: list[str]) -> str:
    if members and all(member.endswith(".npy") for member in members):
        return f"it is a zip of other numpy arrays. {FROM_ARRAYS}"
    if any(member.endswith("/data.pkl") for member in members):
        return f"it is a file of torch.save. {FROM_ARRAYS}"
    return "it is some other zip file. Unpack an archive, or save a spreadsheet as CSV."
