"""`baton explain`: a request's log entry, in words."""

import asyncio
from urllib.parse import quote

from baton import keys
from baton_cli.server import Json, connect
from baton_cli.terminal import plain


def explain_request(url: str, request_id: str) -> None:
    async def fetch() -> Json:
        async with connect(url, key_variable=keys.ADMIN_KEY) as server:
            return dict(await server.get(f"/requests/{quote(request_id, safe='')}"))

    entry = asyncio.run(fetch())
    reuse = entry["materialization"]
    sources = ", ".join(f"{tokens:,} from {source}" for source, tokens in reuse["sources"].items() if tokens)
    resumes = f"; resumed {entry['resumes']} times" if entry["resumes"] else ""
    lines = {
        "Request": f"{entry['id']}: {entry['outcome']}",
        "Workers": ", ".join(entry["workers"].values()) + resumes,
        "Tokens": f"{entry['prompt_tokens']:,} in, {entry['completion_tokens']:,} out",
        "Time": ", ".join(
            f"{stage.replace('_', '-')} {seconds * 1e3:,.1f} ms" for stage, seconds in entry["stages_s"].items()
        ),
        "Reusable": f"{reuse['best_reuse_prompt_tokens']:,} tokens",
        "Reused": f"{reuse['selected_reuse_prompt_tokens']:,} tokens" + (f": {sources}" if sources else ""),
        "Why not more": reuse["miss_reason"] or "nothing more could be",
    }
    print(plain("\n".join(f"{label:<14}{text}" for label, text in lines.items())))
