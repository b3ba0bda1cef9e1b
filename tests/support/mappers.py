"""Mappers in the forms that people write them."""

from detectron2.data import DatasetMapper


class PassesItOn(DatasetMapper):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)


def with_another_flag(cfg, training=True):
    return DatasetMapper(cfg, training)


def without_a_flag(cfg):
    return DatasetMapper(cfg, True)


def the_mapper_itself(record):
    return record | {"instances": None}
