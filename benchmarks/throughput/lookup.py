"""One stream's speed with n-gram speculative decoding (prompt lookup) and without: `make bench-lookup`."""

from statistics import median
from typing import Any

from baton import LLM
from baton_common.checkpoint import Checkpoint
from baton_common.settings import ModelSettings
from benchmarks.cluster import serving

ROUNDS, TOKENS = 7, 200

_CODE = '''def summarize_orders(orders, tax_rate):
    """Return the number of paid orders, their total and the best customer."""
    total = 0.0
    count = 0
    spent_by_customer = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        price = order["quantity"] * order["unit_price"] * (1 + tax_rate)
        total += price
        count += 1
        name = order["customer"]
        spent_by_customer[name] = spent_by_customer.get(name, 0.0) + price
    best = max(spent_by_customer, key=spent_by_customer.get, default=None)
    return {"orders": count, "total": round(total, 2), "best_customer": best}
'''
_LETTER = (
    "Dear tenants, the water will be turned off on Tuesday between nine and twelve, while the pump in the cellar is "
    "replaced. Please fill a few bottles the evening before, and keep your taps closed until the work is done. The "
    "lift will run as usual. If the water looks brown on Tuesday afternoon, let it flow for a minute before you drink "
    "it. Questions can be left in the box by the front door, and will be answered before Tuesday."
)
_RENAME = f"Rename the variable price to cost in this code:\n\n```python\n{_CODE}```"
_REPEAT = f"Repeat this letter word for word, but change Tuesday to Friday:\n\n{_LETTER}"
_STORY = "Write a story about a lighthouse keeper who finds something unexpected on the shore."


def _without(word: str) -> dict[str, Any]:
    """Options that ban the word. Otherwise the small model copies the text and forgets the edit."""
    (token_id,) = Checkpoint(ModelSettings()).load_tokenizer().encode(f" {word}")
    return {"logit_bias": {token_id: -100}}


TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "Rename a variable": (_RENAME, _without("price")),
    "Change a word in a letter": (_REPEAT, _without("Tuesday")),
    "A story, greedy": (_STORY, {}),
    "A story, sampled": (_STORY, {"temperature": 0.8, "seed": 1}),
}


def run_task(url: str, task: str) -> tuple[float, list[int]]:
    """Runs the task, and returns its decode speed in tokens a second and its output tokens."""
    message, options = TASKS[task]
    result = LLM(url=url).chat(message, **{"max_tokens": TOKENS, "temperature": 0, **options})
    return (result.completion_tokens - 1) / (result.latency_s - result.ttft_s), result.token_ids


def main() -> None:
    print("| One stream, tokens a second | Plain | `--speculative ngram` | Ratio |\n|---|---|---|---|")
    with serving("--unified=1") as (plain_url, _), serving("--unified=1", "--speculative=ngram") as (ngram_url, _):
        for task in TASKS:
            rounds = []
            for _ in range(ROUNDS):
                (plain, expected), (ngram, token_ids) = run_task(plain_url, task), run_task(ngram_url, task)
                assert token_ids == expected
                rounds.append((plain, ngram, ngram / plain))
            plains, ngrams, ratios = zip(*rounds, strict=True)
            spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {task} | {median(plains):.1f} | {median(ngrams):.1f} | {spread} |")


if __name__ == "__main__":
    main()
