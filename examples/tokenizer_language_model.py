"""Motion tokens in a plain language model: GPT-2 reads a command and writes the wrist motion for it.

The GPT-2 is tiny and starts untrained, so nothing is downloaded. A pretrained one is extended the same way.
"""

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from motion_tokenizer import MotionTokenizer, path_errors

STEPS, CHANNELS = 15, 6
TEXT_VOCAB_SIZE, END = 128, 0  # ASCII stands in for the model's text tokenizer.
MOVES = {
    "reach forward": (0.20, 0, -0.05, 0, 0, 0),
    "lift it up": (0, 0, 0.15, 0, 0, 0),
    "slide left": (0, 0.12, 0, 0, 0, 0),
    "turn the knob": (0, 0, 0, 0.9, 0, 0),
}


def motion(command: str) -> np.ndarray:
    """One second of wrist deltas that speeds up and slows down."""
    speed = np.hanning(STEPS)
    return np.outer(speed / speed.sum(), MOVES[command])


def train(model: GPT2LMHeadModel, tokenizer: MotionTokenizer, updates: int) -> None:
    answers = tokenizer.encode([motion(command) for command in MOVES])
    rows = [
        torch.tensor([*command.encode(), *(TEXT_VOCAB_SIZE + token for token in answer), END])
        for command, answer in zip(MOVES, answers, strict=True)
    ]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(updates):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def act(model: GPT2LMHeadModel, tokenizer: MotionTokenizer, command: str) -> np.ndarray:
    """Generate under the tokenizer's mask, so that whatever the model writes decodes."""
    prompt = torch.tensor([list(command.encode())])
    shape = {"steps": STEPS, "channels": CHANNELS}

    def allowed(_: int, written: torch.Tensor) -> list[int]:
        ids = (written[prompt.shape[1] :] - TEXT_VOCAB_SIZE).tolist()
        following = TEXT_VOCAB_SIZE + np.flatnonzero(tokenizer.allowed_next(ids, **shape))
        return following.tolist() + ([END] if tokenizer.is_valid(ids, **shape) else [])

    written = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32, prefix_allowed_tokens_fn=allowed
    )
    ids = [token - TEXT_VOCAB_SIZE for token in written[0, prompt.shape[1] :].tolist() if token != END]
    return tokenizer.decode([ids], **shape)[0]


def main(updates: int = 60) -> float:
    """Returns the worst path error of the generated motions, in metres."""
    torch.manual_seed(0)
    tokenizer = MotionTokenizer.default()
    special = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=TEXT_VOCAB_SIZE, n_embd=32, n_layer=1, n_head=2, **special))
    model.resize_token_embeddings(TEXT_VOCAB_SIZE + tokenizer.vocab_size, mean_resizing=False)
    train(model.eval(), tokenizer, updates)

    worst = 0.0
    for command in MOVES:
        metres, radians = path_errors(motion(command), act(model, tokenizer, command))
        print(f"{command:15} off by {1000 * metres:.1f} mm and {np.degrees(radians):.2f} degrees")
        worst = max(worst, float(metres))
    return worst


if __name__ == "__main__":
    main()
