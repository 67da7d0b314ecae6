# Three runners share one soak, and one page shows it all. Save this as .github/workflows/soak.yml, and
# restore-state.sh in .github/. In the repository's settings, let GitHub Actions be the source of Pages.
name: soak
on:
  schedule:
    - cron: "17 */6 * * *"
  workflow_dispatch:
concurrency: soak
permissions:
  contents: read
  actions: read
env:
  GH_TOKEN: ${{ github.token }}

jobs:
  soak:
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    runs-on: ubuntu-latest
    env:
      SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
      STATE: state-${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt  # it names outlast[charts]
      - id: restore
        run: sh .github/restore-state.sh "$STATE"
      - run: exec env -u GH_TOKEN outlast soak --shard "$SHARD" --state "$STATE" --duration 4h
        timeout-minutes: 330  # a job has six hours, and must still save its state
      - id: pack
        if: always() && steps.restore.outcome == 'success'
        run: outlast prune --keep 30d --state "$STATE" && tar -cf "$STATE.tar" --exclude="$STATE/stages" --exclude="$STATE/trees" --exclude="$STATE/checkouts" "$STATE"
      - if: always() && steps.pack.outcome == 'success'
        uses: actions/upload-artifact@v4
        with:
          name: ${{ env.STATE }}
          path: ${{ env.STATE }}.tar
          overwrite: true

  publish:
    needs: soak
    if: ${{ !cancelled() }}  # also when cells have failed
    runs-on: ubuntu-latest
    permissions:
      contents: read
      actions: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      # A runner that was lost this time is shown as it last stood.
      - run: for shard in 1 2 3; do sh .github/restore-state.sh "state-$shard"; done
      - run: outlast report outlast.toml $(printf -- '--state %s ' state-*/) --html site --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      - id: deploy
        uses: actions/deploy-pages@v4
