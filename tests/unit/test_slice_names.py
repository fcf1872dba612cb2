"""What views call slices and long names."""

import uuid

from gpucells.model import slice_names
from gpucells.model.devices import DeviceInfo
from gpucells.status import wording


def gpu(*profiles):
    whole = DeviceInfo("A100", f"GPU-{uuid.uuid4()}", partitioned=bool(profiles))
    return [whole, *(DeviceInfo("A100", f"MIG-{uuid.uuid4()}", each, parent=whole.uuid) for each in profiles)]


def test_slices_of_one_profile_differ_also_across_gpus():
    devices = [*gpu("1g.5gb", "1g.5gb"), *gpu(), *gpu("1g.5gb")]
    slice_names.learn(devices)

    listed = ", ".join(each.uuid for each in devices if each.parent)
    assert wording.place(listed) == "MIG 1g.5gb #0:0, MIG 1g.5gb #0:1, MIG 1g.5gb #2:0"


def test_an_unknown_uuid_is_kept_in_text_and_cut_in_a_column():
    unknown = f"MIG-{uuid.uuid4()}"

    assert slice_names.in_text(f"on {unknown}.") == f"on {unknown}."
    assert wording.place(f"cuda:0, {unknown}") == f"cuda:0, {unknown[:12]}"


def test_a_shortened_name_keeps_both_ends():
    assert wording.shortened("resnet50_imagenet_cosine_seed_12", 20) == "resnet…osine_seed_12"
