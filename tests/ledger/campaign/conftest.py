from campaign.conftest import project, upstream  # noqa: F401 (fixtures)
