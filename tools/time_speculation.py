"""Times greedy replies to real prompts: plain, with look-ups, and with a draft model too.

Each reply is a fresh `ridge run`, which ends where the model ends its turn. The three ways must give the same text.
A peer's plain generation is timed beside each prompt, so that a drifting machine affects both alike.
"""

import argparse
import json
import re
import shlex
import subprocess
from pathlib import Path
from statistics import geometric_mean


def time_reply(command: list[str]) -> tuple[str, float, str]:
    """The text, the tokens a second, and how many guesses were accepted."""
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    rate = re.findall(r"decode .*?\(([\d.]+) t/s\)", run.stderr)[0]
    return run.stdout, float(rate), "".join(re.findall(r"\d+ of \d+", run.stderr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path, help="a JSON array of objects with a kind and a prompt")
    parser.add_argument("-m", required=True, help="the model")
    parser.add_argument("--draft", required=True, help="the draft model")
    parser.add_argument("-n", default="128", help="the most tokens in a reply")
    parser.add_argument("--ridge", default="target/release/ridge", help="the command")
    parser.add_argument("--peer", help="a command that prints llama-bench's JSON for generation alone")
    args = parser.parse_args()

    ways = {"plain": ["--no-lookup"], "look-ups": [], "draft": ["--draft", args.draft]}
    rows: list[tuple[str, dict[str, float]]] = []
    for case in json.loads(args.prompts.read_text()):
        command = [*shlex.split(args.ridge), "run", "-m", args.m, "--temp", "0", "-n", args.n, "-p", case["prompt"]]
        replies = {way: time_reply(command + flags) for way, flags in ways.items()}
        if len({text for text, _, _ in replies.values()}) > 1:
            raise SystemExit(f"speculation changed the reply to {case['prompt']!r}")
        rates = {way: rate for way, (_, rate, _) in replies.items()}
        if args.peer:
            rates = {"peer": json.loads(subprocess.check_output(shlex.split(args.peer)))[0]["avg_ts"], **rates}
        rows.append((case["kind"], rates))
        shown = ", ".join(f"{way} {rate:.1f}" for way, rate in rates.items())
        print(f"{case['kind']}: {shown} t/s; {replies['draft'][2]} guesses accepted", flush=True)

    print("\nGeometric means, in tokens a second and as multiples of the first:")
    for kind in [*dict.fromkeys(kind for kind, _ in rows), "all"]:
        means = {way: geometric_mean(row[way] for own, row in rows if kind in (own, "all")) for way in rows[0][1]}
        first = next(iter(means.values()))
        print(f"{kind}: " + ", ".join(f"{way} {mean:.1f} ({mean / first:.2f}x)" for way, mean in means.items()))


if __name__ == "__main__":
    main()
