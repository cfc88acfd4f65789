"""The audit command."""

import json

from tfsafeops._audit.api import audit
from tfsafeops._cli.loading import stderr_discarded


def main(path: str, as_json: bool, any_size: bool) -> int:
    """Print the findings, and return 1 if there are any. A file that cannot be read raises."""
    with stderr_discarded():  # protobuf logs its own lines about a damaged file
        findings = audit(path, any_size=any_size)
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        for finding in findings:
            print(finding, end="\n\n")
        print(f"{path}: {len(findings) or 'no'} finding{'' if len(findings) == 1 else 's'}")
    return 1 if findings else 0
