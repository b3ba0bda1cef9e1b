"""Steps as users might write them, rightly and wrongly."""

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
