"""Partitions from a site file."""


def test_a_site_replaces_partitions_and_its_results_stay_apart(project):
    project.campaign(
        "partitions.big.prepare = 'W=own'\njobs.a = { partition = 'big', run = 'echo $W >> ran' }"
    )
    project.write("site.toml", "partitions.big.prepare = ['W=site']")
    project.expect(0, "soak", "--site", "site.toml", "--rounds", "1", "--html", "pages")
    assert "1 of 1 cell passed" in project.read("pages/index.html") and project.states() == {"a": "pending"}
    project.sweep()
    project.env["OUTLAST_SITE"] = "site.toml"
    project.sweep(0, "--fresh")
    assert project.lines("ran") == ["site", "own", "site"]


def test_a_mistake_names_the_site_file_and_runs_nothing(project):
    project.campaign("jobs.a = { partition = 'big', run = 'touch ran' }")
    assert "unknown partition `big`" in project.sweep(2).out
    assert "site.toml: no such site file" in project.sweep(2, "--site", "site.toml").out
    for text, said in {
        "partitions = { a = {}, big.scheduler = 'slurn' }": "partitions.big.scheduler: 'slurn'",
        "partitions.local.scheduler = 'slurm'": "partitions.local.scheduler",
        "jobs.b.run = 'true'": "jobs: unknown key",
    }.items():
        project.write("site.toml", text)
        assert f"site.toml: {said}" in project.sweep(2, "--site", "site.toml").out
    assert not (project.root / "ran").exists()
