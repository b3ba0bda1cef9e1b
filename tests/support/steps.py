"""Steps as users might write them, rightly and wrongly."""

import os

from detectron2.utils.events import get_event_storage
from torch import nn

import raydet


class Doubled(raydet.Step):
    def forward(self, model, batch):
        loss = model(batch)["loss"]
        return {"loss": loss, "loss_again": loss}


class TwoPasses(raydet.Step):
    def forward_backward(self, model, batch, backward):
        super().forward_backward(model, batch, backward)
        return super().forward_backward(model, batch, backward)


class Remembering(raydet.Step):
    """Weights each loss by the sum of those that this worker has seen."""

    total = 0.0

    def forward(self, model, batch):
        loss = model(batch)["loss"]
        self.total += loss.item()
        return {"loss": self.total * loss}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total = saved["total"]


class NotAStep:
    pass


class OwnBackward(raydet.Step):
    def forward_backward(self, model, batch, backward):
        losses = model(batch)
        losses["loss"].backward()
        return losses


class ReturnsNothing(raydet.Step):
    def forward_backward(self, model, batch, backward):
        backward(model(batch)["loss"])


class Raises(raydet.Step):
    def forward(self, model, batch):
        raise LookupError("no teacher")


class KeepsAnObject(raydet.Step):
    def state_dict(self):
        return {"thing": NotAStep()}


class SharesAnObject(KeepsAnObject):
    state_is_shared = True


class AddsALayer(raydet.Step):
    def setup(self, model):
        model.adapter = nn.Linear(1, 1)


class FailsOnce(Remembering):
    """After it has changed its state in the third step."""

    def forward(self, model, batch):
        losses = super().forward(model, batch)
        if get_event_storage().iter == 2 and os.path.exists("fail"):
            os.remove("fail")
            raise LookupError("just once")
        return losses


class Alternating(raydet.Step):
    def forward(self, model, batch):
        name = "loss_even" if get_event_storage().iter % 2 else "loss_odd"
        return {name: model(batch)["loss"], "loss_off": 0.0}
