# Deployments for `calibrant serve`, or for `prefect deploy --all` against your own server.
# The worker needs calibrant installed, and CALIBRANT_STORE set to an absolute path.
name: calibrant

# Nothing to fetch: the entrypoint is the installed package.
pull: []

definitions:
  benchmark: &benchmark
    entrypoint: calibrant.flows.benchmark.benchmark
    work_pool: {name: calibrant}

deployments:
  - <<: *benchmark
    name: nightly
    description: Every experiment of the paper with a small encoder.
    parameters: {suite: paper-small}
    schedules: [{slug: nightly, cron: "0 2 * * *", timezone: UTC}]
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}

  - <<: *benchmark
    name: weekly
    description: The paper at full size, for a GPU. Its schedule starts paused.
    parameters: {suite: paper}
    schedules: [{slug: weekly, cron: "0 4 * * 6", timezone: UTC, active: false}]
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}

  - <<: *benchmark
    name: on-demand
    description: Any suite. Give a built-in name, or a file's absolute path.
    parameters: {suite: demo}

  - name: monitor
    entrypoint: calibrant.flows.monitor.monitor
    work_pool: {name: calibrant}
    description: Watches an export's logs. Give `export` and `logs` absolute paths, then turn its schedule on.
    parameters: {export: "", logs: ""}
    schedules: [{slug: daily, cron: "0 6 * * *", timezone: UTC, active: false}]
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
