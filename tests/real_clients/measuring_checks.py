"""An evaluator and a load generator, with their default settings."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

# The questions in quiz.jsonl and their answers are model-written. They compare two backends, and
# say nothing of a model's quality.
QUIZ = {
    "task": "quiz",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).with_name("quiz.jsonl"))}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [
        {"metric": name, "aggregation": "mean", "higher_is_better": True}
        for name in ("acc", "acc_norm")
    ],
}
ROUNDING = 1e-3  # between two fp32 sums of a choice's log-probabilities, in nats
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 3, 24, 12


def lm_eval(url, model):
    """Multiple choice through the server, against lm-eval's own transformers backend in fp32."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def evaluate(backend, arguments, **settings):
        tasks = TaskManager(include_defaults=False)
        report = simple_evaluate(backend, arguments, [dict(QUIZ)], task_manager=tasks, **settings)
        samples = sorted(report["samples"]["quiz"], key=lambda sample: sample["doc_id"])
        scores = {name: report["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")}
        marks = [(sample["acc"], sample["acc_norm"]) for sample in samples]
        return scores, marks, [pair for sample in samples for pair in sample["filtered_resps"]]

    served = {"model": model, "base_url": f"{url}/completions"}
    local = {"pretrained": model, "dtype": "float32"}
    scores, marks, choices = evaluate("local-completions", served)
    their_scores, their_marks, their_choices = evaluate("hf", local, device="cpu")
    assert (scores, marks) == (their_scores, their_marks), (scores, their_scores)
    pairs = list(zip(choices, their_choices, strict=True))
    assert all(is_greedy == theirs for (_, is_greedy), (_, theirs) in pairs)
    worst = max(abs(ours - theirs) for (ours, _), (theirs, _) in pairs)
    assert worst < ROUNDING, worst
    return f"both score {scores}; {len(pairs)} log-likelihoods differ by at most {worst:.1e}"


def guidellm(url, model):
    """A short benchmark. guidellm finds the model's name, and so its tokenizer, by itself."""
    data = f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"
    command = [Path(sys.executable).with_name("guidellm"), "run", "--data", data]
    command += ["--backend", f"kind=openai_http,target={url.removesuffix('/v1')}"]
    command += ["--profile", "kind=synchronous"]
    command += ["--constraint", f"kind=max_requests,count={REQUESTS}"]
    with tempfile.TemporaryDirectory() as folder:
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        (benchmark,) = json.loads(Path(folder, "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    counts = [request["output_tokens"] for request in requests["successful"]]
    assert (counts, requests["errored"]) == ([OUTPUT_TOKENS] * REQUESTS, []), requests
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
    return f"{REQUESTS} streams of {OUTPUT_TOKENS} tokens from {model}, and no error"
