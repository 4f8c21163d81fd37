"""Measures the size and quality of each export format, and llama.cpp's parity with Pluton.

python -m benchmarks.quality.exports table CHATS
python -m benchmarks.quality.exports parity
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch

from pluton.api.export import export_model
from pluton.core.messages import Conversation, Message
from pluton.data.mixture import MixedSource
from pluton.distributed.hardware import Hardware
from pluton.export.check import load_decoder
from pluton.export.data import TOKENIZER_TEST_TEXT, load_builtin_chats
from pluton.export.formats import FORMATS
from pluton.export.gguf.llama_cpp import run_llama_server
from pluton.export.job import ExportJob, ExportSettings
from pluton.model.handle import ModelHandle

GRANITE, SMOL = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


def print_format_table(arguments: argparse.Namespace, scratch: Path) -> None:
    settings = ExportSettings(
        formats=arguments.formats,
        calibration_samples=arguments.calibration_samples,
        max_length=arguments.max_length,
    )
    export = ExportJob(
        settings, ModelHandle.open(arguments.model), 0, [MixedSource(data=arguments.chats)]
    )
    print("| Format | MB | KL | Top-1 | Perplexity | Seconds |\n|---|--:|--:|--:|--:|--:|")
    with export.open_exporter(Hardware().select_device(), scratch) as exporter:
        for name in arguments.formats:
            directory, start_time = scratch / "export", time.perf_counter()
            directory.mkdir()
            report = exporter.export(FORMATS[name], directory, directory)
            quality, seconds = report.quality, time.perf_counter() - start_time
            print(
                f"| `{name}` | {report.bytes / 1e6:,.0f} | {quality.kl:.4f} | "
                f"{quality.top1_agreement:.1%} | {quality.perplexity:.2f} | {seconds:.0f} |",
                *report.notes,
                flush=True,
            )
            shutil.rmtree(directory)
    print(f"{quality.tokens:,} tokens; the source's perplexity is {quality.source_perplexity:.2f}.")


@torch.no_grad()
def check_parity(arguments: argparse.Namespace, scratch: Path) -> None:
    for index, name in enumerate(arguments.models):
        model, file = ModelHandle.open(name), scratch / f"{index}.gguf"
        export_model(name, "gguf:F32", file, check_tokens=256)
        decoder, chat = (
            load_decoder(model.config, model.get_weight_reader(), torch.device("cpu")),
            model.chat,
        )
        texts = [TOKENIZER_TEST_TEXT, *(reply for _, reply in load_builtin_chats())]
        prompts = [prompt for prompt, _ in load_builtin_chats()[:4]]
        matching_prompt_count = matching_reply_count = 0
        with run_llama_server(file) as server:
            matching_text_count = sum(
                server.tokenize_text(text) == chat.tokenizer.encode(text) for text in texts
            )
            for text in prompts:
                prompt = chat.encode_prompt(Conversation((Message("user", text),)))
                rendered = server.post_json(
                    "/apply-template", messages=[{"role": "user", "content": text}]
                )
                matching_prompt_count += server.tokenize_text(rendered["prompt"]) == prompt
                greedy = {"temperature": 0, "n_predict": NEW_TOKENS, "return_tokens": True}
                reply = server.post_json("/completion", prompt=prompt, **greedy)["tokens"]
                # The greedy replies match if each token is Pluton's argmax given the previous ones.
                states = decoder.compute_hidden_states(torch.tensor(prompt + reply[:-1]))[
                    -len(reply) :
                ]
                matching_reply_count += (states @ decoder.head_VD.T).argmax(-1).tolist() == reply
        file.unlink()
        print(
            f"{name}: the same ids for {matching_text_count} of {len(texts)} texts, and "
            f"of {len(prompts)} chats the same prompt for {matching_prompt_count} and "
            f"greedy reply for {matching_reply_count}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    table_parser, parity_parser = commands.add_parser("table"), commands.add_parser("parity")
    table_parser.add_argument("chats", type=Path, help="to calibrate on")
    table_parser.add_argument("--model", default=GRANITE)
    table_parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    table_parser.add_argument("--calibration-samples", type=int, default=16)
    table_parser.add_argument("--max-length", type=int, default=512)
    table_parser.set_defaults(work=print_format_table)
    parity_parser.add_argument("models", nargs="*", default=[SMOL, GRANITE])
    parity_parser.set_defaults(work=check_parity)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.work(arguments, Path(scratch))


if __name__ == "__main__":
    main()
