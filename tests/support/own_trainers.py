"""Trainer classes with their own steps, loops, hooks and loaders, written as projects write them."""

import copy
import os
import random
import sys
from collections import deque
from pathlib import Path

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_train_loader, get_detection_dataset_dicts
from detectron2.data.samplers import TrainingSampler
from detectron2.engine import DefaultTrainer, HookBase, SimpleTrainer, TrainerBase, hooks
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

SEEN = []  # the batches that the model has been trained on


def add_config(cfg):
    cfg.MINE = CfgNode({"TEACHER_FROM": 2, "LABELLED": ("train@raydet",), "MORE_SETS": ()})


@META_ARCH_REGISTRY.register()
class Knobs(nn.Module):
    """Its losses do not depend on the images, so a script that draws others still gives the same weights."""

    def __init__(self, cfg):
        super().__init__()
        self.first = nn.Parameter(torch.ones(2))
        self.second = nn.Parameter(torch.ones(2))

    def forward(self, samples):
        if not self.training:
            found = {"pred_boxes": Boxes(torch.tensor([[0.0, 0, 60, 60]])), "scores": torch.ones(1)}
            return [{"instances": Instances((128, 128), pred_classes=torch.zeros(1), **found)} for _ in samples]
        SEEN.append(samples)
        pull = 3 + comm.get_rank() - (comm.get_world_size() - 1) / 2  # 3, as a mean over the ranks
        return {"loss_first": (self.first - pull).square().sum(), "loss_second": (self.second * self.first).sum()}


class OwnStep(DefaultTrainer):
    """Two updates for each step, with a weight for the second loss that grows by a counter of its own."""

    updates = 0

    def run_step(self):
        for _ in range(2):
            self.updates += 1
            losses = self.model(next(self._trainer._data_loader_iter))
            losses["loss_second"] = losses["loss_second"] * self.updates / 10
            self.optimizer.zero_grad()
            sum(losses.values()).backward()
            self.optimizer.step()
        self._trainer._write_metrics(losses, 0)


class _Halving(SimpleTrainer):
    def run_step(self):
        losses = {name: loss / 2 for name, loss in self.model(next(self._data_loader_iter)).items()}
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self._write_metrics(losses, 0)
        self.optimizer.step()


class InnerStep(DefaultTrainer):
    def __init__(self, cfg):
        super().__init__(cfg)
        self._trainer = _Halving(self.model, self.data_loader, self.optimizer)


class Copy(SimpleTrainer):
    """An early `DefaultTrainer` for one GPU, which freezes a layer and steps its scheduler by itself."""

    def __init__(self, cfg):
        model = self.build_model(cfg)
        model.second.requires_grad = False
        super().__init__(model, self.build_train_loader(cfg), self.build_optimizer(cfg, model))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.checkpointer = DetectionCheckpointer(model, cfg.OUTPUT_DIR)
        self.start_iter, self.max_iter, self.cfg = 0, cfg.SOLVER.MAX_ITER, cfg

    build_model = staticmethod(build_model)
    build_optimizer = staticmethod(build_optimizer)
    build_train_loader = staticmethod(build_detection_train_loader)

    def resume_or_load(self, resume=True):
        self.checkpointer.resume_or_load(self.cfg.MODEL.WEIGHTS, resume=resume)

    def train(self):
        super().train(self.start_iter, self.max_iter)

    def run_step(self):
        super().run_step()
        self.storage.put_scalar("lr", self.optimizer.param_groups[0]["lr"], smoothing_hint=False)
        self.scheduler.step()


class Teacher(DefaultTrainer):
    """A loop of its own over pairs of batches. The teacher is made half way, and is what the script reports."""

    teacher = None

    @classmethod
    def build_train_loader(cls, cfg):
        labelled = get_detection_dataset_dicts(cfg.MINE.LABELLED)
        return zip(build_detection_train_loader(cfg, dataset=labelled), build_detection_train_loader(cfg), strict=True)

    def build_hooks(self):
        def student():
            return {f"{task}_student": scores for task, scores in self.test(self.cfg, self.model).items()}

        def teacher():
            return self.test(self.cfg, self.teacher or self.model)

        return [hooks.LRScheduler(), hooks.EvalHook(0, teacher), hooks.EvalHook(0, student)]

    def train(self):
        with EventStorage(self.start_iter) as self.storage:
            self.before_train()
            for iteration in range(self.start_iter, self.max_iter):
                self.iter = iteration
                self.before_step()
                self.teach(*next(self._trainer._data_loader_iter))
                self.after_step()

    def teach(self, labelled, unlabelled):
        student = getattr(self.model, "module", self.model)
        if self.iter == self.cfg.MINE.TEACHER_FROM:
            self.teacher = copy.deepcopy(student)
        losses = self.model(labelled + unlabelled)
        if self.teacher:
            losses["loss_taught"] = (student.first - self.teacher.first.detach()).square().sum()
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self._trainer._write_metrics(losses, 0)
        self.optimizer.step()
        if self.teacher:
            self.teacher.first.data.lerp_(student.first.data, 0.25)


class _Decay(HookBase):
    """Shrinks a weight by how many losses it has seen logged. It has no `state_dict`."""

    def before_train(self):
        self.iter, self.recent, self.totals = 0, deque(maxlen=2), np.zeros(1)

    def after_step(self):
        losses = comm.all_gather(self.trainer.storage.latest().get("total_loss", (0,))[0])
        self.recent.append(bool(losses[0]))
        self.totals += sum(self.recent)
        self.iter += 1
        getattr(self.trainer.model, "module", self.trainer.model).second.data *= 0.999 ** (self.iter + self.totals[0])


class OwnHooks(DefaultTrainer):
    def build_hooks(self):
        return [_Decay(), *super().build_hooks()]


class _KeepsTheBest(HookBase):
    def after_step(self):
        if (latest := self.trainer.storage.latest().get("bbox/AP")) and latest[1] == self.trainer.iter:
            self.trainer.checkpointer.save("model_best", scores=self.trainer._last_eval_results)
            self.trainer.storage.put_scalar("scored_at", self.trainer.iter + 1)


class AfterScoring(DefaultTrainer):
    def build_hooks(self):
        return [*super().build_hooks(), _KeepsTheBest()]


class _Thaw(HookBase):
    done = False

    def before_train(self):
        self.trainer.model.second.requires_grad = False

    def before_step(self):
        if not self.done and self.trainer.iter >= 1:
            self.done = self.trainer.model.second.requires_grad = True


class _Tally:
    """A helper that holds only a number."""

    count = 0


class Accumulates(DefaultTrainer):
    """It thaws a layer once, and updates at every second step."""

    def build_hooks(self):
        self.tally = _Tally()
        return [_Thaw(), *super().build_hooks()]

    def run_step(self):
        losses = self.model(next(self._trainer._data_loader_iter))
        sum(losses.values()).backward()
        self._trainer._write_metrics(losses, 0)
        self.tally.count += 1
        if self.tally.count % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


class _Evaluates(DefaultTrainer):
    """It keeps a mean of the weights so far, and its one evaluation hook calls `evaluate`."""

    def build_hooks(self):
        self.mean = torch.optim.swa_utils.AveragedModel(self.model)
        averaging = hooks.CallbackHook(after_step=lambda _: self.mean.update_parameters(self.model))
        return [hooks.LRScheduler(), averaging, hooks.EvalHook(2, lambda: self.evaluate())]


class ReportsItsMean(_Evaluates):
    def evaluate(self):
        return copy.deepcopy(self.test(self.cfg, self.mean))


class SwapsItsMeanIn(_Evaluates):
    def swap(self):
        for one, other in zip(self.model.parameters(), self.mean.parameters(), strict=True):
            one.data, other.data = other.data.clone(), one.data.clone()

    def evaluate(self):
        self.swap()
        scores = self.test(self.cfg, self.model)
        self.swap()
        return scores


class ScoresItsMeanAtTheEnd(_Evaluates):
    def evaluate(self):
        return self.test(self.cfg, self.model)

    def ema_test(self, cfg, model):
        return self.test(cfg, self.mean)


class OnlyPrintsItsMean(_Evaluates):
    def evaluate(self):
        scores = self.test(self.cfg, self.model)
        print(self.test(self.cfg, self.mean))
        return scores


class CutsTheRate(DefaultTrainer):
    def build_hooks(self):
        def evaluate():
            scores = self.test(self.cfg, self.model)
            self.optimizer.param_groups[0]["lr"] /= 2
            return scores | {"seen": {"AP": scores["bbox"]["AP"] + 1}}

        return [hooks.EvalHook(2, evaluate)]


class _Exit(HookBase):
    def after_step(self):
        self.trainer.storage.put_scalar("distance", abs(self.trainer.iter - 1))
        if self.trainer.iter == 3:
            sys.exit(0)


class StopsEarly(DefaultTrainer):
    def build_hooks(self):
        return [*super().build_hooks(), _Exit(), hooks.BestCheckpointer(1, self.checkpointer, "distance", "min")]


class _Marking(DatasetMapper):
    is_strong = True

    def __call__(self, record):
        return super().__call__(record) | {"strong": self.is_strong}


class ClosesItsAugmentation(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        cls.mapper = _Marking(cfg, True)
        return build_detection_train_loader(cfg, mapper=cls.mapper, aspect_ratio_grouping=False)

    def before_step(self):
        self.mapper.is_strong = self.iter < 4
        super().before_step()


class OneOfEachSet(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        sets = [get_detection_dataset_dicts([name]) for name in (*cfg.DATASETS.TRAIN, *cfg.MINE.MORE_SETS)]
        loaders = [build_detection_train_loader(cfg, dataset=records) for records in sets]
        return ([batch[0] for batch in batches] for batches in zip(*loaders, strict=True))


class ChangesItsModel(DefaultTrainer):
    def __init__(self, cfg):
        cfg.MODEL.PIXEL_MEAN = [1.0, 2.0, 3.0]
        super().__init__(cfg)


class _Reduces(HookBase):
    def after_step(self):
        self.trainer.storage.put_scalar("ranks", sum(comm.all_gather(1)))


class InsertsAHook(DefaultTrainer):
    def build_hooks(self):
        listed = super().build_hooks()
        listed.insert(-1, _Reduces())
        return listed


class InOrder(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_detection_train_loader(cfg, sampler=TrainingSampler(16, shuffle=False))


class FactorForEachMilestone(DefaultTrainer):
    @classmethod
    def build_lr_scheduler(cls, cfg, optimizer):
        factors = dict(zip(cfg.SOLVER.STEPS, (0.5, 0.25, 0.1), strict=True))
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda iteration: factors.get(iteration, 1))


def marked(records):
    return [record | {"mixed": True} for record in records]


class OwnLoop(DefaultTrainer):
    """Its loop calls no hooks."""

    def train(self):
        for batch in self.data_loader:
            self.optimizer.zero_grad()
            sum(self.model(batch).values()).backward()
            self.optimizer.step()


class NoTrainerBase:
    build_model = staticmethod(build_model)

    def train(self):
        raise AssertionError("it is not run")


class PartsOnly(TrainerBase):
    build_model = staticmethod(build_model)
    build_lr_scheduler = staticmethod(build_lr_scheduler)


class CountsEpochs(DefaultTrainer):
    def __init__(self, cfg):
        cfg.SOLVER.MAX_ITER = 10 * 16 // cfg.SOLVER.IMS_PER_BATCH
        super().__init__(cfg)


class BrokenStep(DefaultTrainer):
    def run_step(self):
        raise KeyError("no such branch")


class MixUp:
    def __init__(self, loader):
        self.dataset = loader

    def __iter__(self):
        return ([sample | {"mixed": True} for sample in batch] for batch in self.dataset)


class EditsBatches(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return MixUp(build_detection_train_loader(cfg))


class WrapsItsLoader(DefaultTrainer):
    def __init__(self, cfg):
        super().__init__(cfg)
        self._trainer = SimpleTrainer(self.model, MixUp(self.data_loader), self.optimizer)


class Relabels(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        records = get_detection_dataset_dicts(cfg.DATASETS.TRAIN)
        return build_detection_train_loader(cfg, dataset=[record | {"mixed": True} for record in records])


class _OwnSampler(TrainingSampler):
    pass


class RandomHalf(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        half = random.sample(get_detection_dataset_dicts(cfg.DATASETS.TRAIN), 8)
        return build_detection_train_loader(cfg, dataset=half, sampler=_OwnSampler(8))


class ReadsAFolder(DefaultTrainer):
    """It takes images from the training set's folder, whatever set they are in."""

    @classmethod
    def build_train_loader(cls, cfg):
        records = get_detection_dataset_dicts(cfg.DATASETS.TRAIN)
        files = sorted(Path(records[0]["file_name"]).parent.glob(cfg.MINE.LABELLED[0]))
        return build_detection_train_loader(cfg, dataset=[records[0] | {"file_name": os.fspath(own)} for own in files])
