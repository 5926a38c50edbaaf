"""Distil one pretrained model into another. From the checkout:

lightning fit --config examples/distill.yaml --data.sources '{"notes": "notes/"}'
"""

from torch import nn

from lit_chunkce import ChunkedLMModule, Entropy, load_pretrained


class Distiller(ChunkedLMModule):
    """Logs the divergence and the student's entropy beside the usual metrics."""

    def __init__(
        self,
        model: nn.Module,
        teacher: str = "gpt2",
        divergence: str = "forward_kl",
        temperature: float = 1.0,
        hard_label_weight: float = 0.0,
        **options,
    ):
        super().__init__(model, metrics=[Entropy()], **options)
        # In a tuple the teacher is no submodule, so it stays out of checkpoints, the optimizer and train().
        self.teacher = (load_pretrained(teacher).eval().requires_grad_(False),)
        self.settings = {"divergence": divergence, "temperature": temperature, "hard_label_weight": hard_label_weight}

    def chunked_loss(self, batch):
        return super().chunked_loss(batch, teacher=self.teacher[0].to(self.device), **self.settings)
