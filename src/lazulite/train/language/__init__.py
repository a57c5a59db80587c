"""Language models: from scratch, fine-tuned in full, or with LoRA."""

from lazulite.train.language.evaluation import evaluate_llama
from lazulite.train.language.training import train_llama

__all__ = ["evaluate_llama", "train_llama"]
