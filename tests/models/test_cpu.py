from rlprm.models.cpu import processor_name

CORE = "processor\t: 0\ncpu family\t: {}\nmodel\t\t: {}\nmodel name\t: AMD EPYC\n\n"


def test_two_generations_with_one_name_are_told_apart(tmp_path):
    (old := tmp_path / "old").write_text(2 * CORE.format(25, 17))
    (new := tmp_path / "new").write_text(2 * CORE.format(26, 2))
    assert processor_name(old).count("family 25 model 17") == 1
    assert "family 26 model 2" in processor_name(new)


def test_a_system_that_does_not_describe_its_processor_still_has_a_name(tmp_path):
    name = processor_name(tmp_path / "absent")
    assert name.endswith(")") and "family" not in name
