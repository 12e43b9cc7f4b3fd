"""What Quarto has no setting for. `make docs` runs this on the rendered site."""

import json
import re
import sys
from pathlib import Path

site = Path(sys.argv[1])

# A page with an HTML output gets jQuery and RequireJS from another host. Ours use neither.
UNUSED = r"<script src=\"https://[^>]*></script>|<script[^>]*>define\('jquery'.*?</script>"
# A result table's last label may be its note, and then the one before is the row's name.
NOTED = r"(<table[^>]*class=\"dataframe)(?=(?:(?!</thead>).)*<th>note</th>\s*<th></th>)"
for page in site.rglob("*.html"):
    text = re.sub(UNUSED, "", page.read_text("utf-8"))
    page.write_text(re.sub(NOTED, r"\1 noted", text, flags=re.DOTALL), "utf-8")

# The search weighs titles most, so each entry of the reference gets its own.
entries = json.loads((site / "search.json").read_text("utf-8"))
for entry in entries:
    if entry["href"] == "nbs/reference.html":
        entry["text"] = ""
    elif entry["href"].startswith("nbs/reference.html#"):
        entry["title"] = entry["section"] = entry["section"].removeprefix("Captioner.")
(site / "search.json").write_text(json.dumps(entries), "utf-8")
