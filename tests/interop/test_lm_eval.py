import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.support.equivalence import near
from tests.support.real_models import saved_tokenizer

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small town in Peru"]),
    ("Water freezes at a temperature of", ["zero degrees Celsius", "a hundred degrees Celsius"]),
    ("def add(a, b):\n    return", ["a + b", "a * b", "None"]),
    ("Die Hauptstadt von Österreich heißt", ["Wien", "Zürich", "東京 😀"]),
    ("Bees make honey, and cows give", ["milk", "wool"]),
    ("Count on: " + " ".join(map(str, range(1, 60))), ["60", "61 62 63"]),
]
TASKS = {
    "choices": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: 0\nmetric_list: [{metric: acc}]",
    "rolling": "output_type: loglikelihood_rolling\ndoc_to_target: question\nmetric_list: [{metric: bits_per_byte}]",
    "writing": "output_type: generate_until\ndoc_to_target: '{{choices[0]}}'\nmetric_list: [{metric: exact_match}]\n"
    'generation_kwargs: {until: [".", "\\n"], max_gen_toks: 8, do_sample: false}',
}


@pytest.fixture(scope="module")
def samples(cluster, tmp_path_factory):
    """For each task, pairs of what Baton and the `hf` backend said about one document."""
    folder = tmp_path_factory.mktemp("tasks")
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": q, "choices": choices}) + "\n" for q, choices in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, rest in TASKS.items():
        head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(source)}\ntest_split: test"
        (folder / f"{name}.yaml").write_text(f"{head}\ndoc_to_text: question\n{rest}\n")

    def run(back_end, **arguments):
        tasks = TaskManager(include_path=str(folder), include_defaults=False)
        options = {"batch_size": 4, "device": "cpu", "bootstrap_iters": 0, "task_manager": tasks}
        return lm_eval.simple_evaluate(back_end, arguments, list(TASKS), **options)["samples"]

    ours = run(
        "local-completions",
        model=cluster.model,
        base_url=f"{cluster.url}/v1/completions",
        tokenizer_backend="huggingface",
    )
    theirs = run("hf", pretrained=cluster.model, dtype="float32")
    return {
        name: [(a["filtered_resps"], b["filtered_resps"]) for a, b in zip(ours[name], theirs[name], strict=True)]
        for name in TASKS
    }


def test_log_likelihoods_are_those_of_the_hf_back_end(samples, cluster):
    count, gaps = saved_tokenizer(cluster.model).encode, []
    for (_, choices), (ours, theirs) in zip(QUESTIONS, samples["choices"], strict=True):
        for choice, (logprob, greedy), (expected, expected_greedy) in zip(choices, ours, theirs, strict=True):
            assert greedy == expected_greedy
            gaps.append(abs(logprob - expected) / len(count(f" {choice}")))
    for (question, _), ((logprob,), (expected,)) in zip(QUESTIONS, samples["rolling"], strict=True):
        gaps.append(abs(logprob - expected) / len(count(question)))
    print(f"the largest gap is {max(gaps):.4f} a token")
    assert max(gaps) < near(0.02)


def test_greedy_texts_are_those_of_the_hf_back_end(samples):
    ours, theirs = zip(*samples["writing"], strict=True)
    assert ours == theirs
    assert "Paris" in ours[0][0]
