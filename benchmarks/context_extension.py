"""Loss against position beyond a model's context: as it is or extended, before or after a short run.

python -m benchmarks.context_extension long_document.txt
python -m benchmarks.context_extension long_document.txt --extend --train other_text.txt
"""

import argparse
import time

from lightning import Trainer, seed_everything

from lit_chunkce import ByPosition, ChunkedLMModule, MeanLoss, TextDataModule, load_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scored", help="A text file with at least --length tokens. Its start is scored, as one row.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=12288)
    parser.add_argument("--ranges", type=int, default=6, help="Of positions, to report.")
    parser.add_argument("--extend", action="store_true", help="Load the model with context_length=--length.")
    parser.add_argument("--train", help="Other text, to train on first.")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--train_length", type=int, default=1024, help="Tokens in a step. On a GPU, use --length.")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    args = parser.parse_args()

    seed_everything(0)
    model = load_pretrained(args.model, context_length=args.length if args.extend else None)
    edges = [args.length * part // args.ranges for part in range(1, args.ranges)]
    module = ChunkedLMModule(model, metrics=[ByPosition(MeanLoss(), edges)], learning_rate=args.learning_rate)
    trainer = Trainer(
        devices=1, max_steps=args.steps, limit_val_batches=0, limit_test_batches=1, gradient_clip_val=1.0,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    if args.train:
        trainer.fit(module, TextDataModule({"other": args.train}, seq_len=args.train_length, val_fraction=0))
    data = TextDataModule(test_sources={"scored": args.scored}, seq_len=args.length)
    (logged,) = trainer.test(module, data, verbose=False)
    if (tokens := int(data.rows("test")[0]["attention_mask"].sum())) < args.length:
        raise SystemExit(f"{args.scored} has only {tokens:,} tokens.")
    print(f"{model.config.rope_parameters}, after {trainer.global_step} steps; {time.process_time():.0f} CPU seconds")
    for key, loss in logged.items():
        if "by_position" in key:
            print(f"{key.rpartition('/')[2]:>12}  {loss:.3f}")


if __name__ == "__main__":
    main()
