# Deploys the flow to a process work pool, as tokenize-corpus/pool. See docs/reference/prefect.md.
name: corpusmill
pull: [] # The worker has corpusmill installed.

deployments:
  - name: pool
    entrypoint: corpusmill.flows.form.tokenize_served
    work_pool:
      name: corpusmill
      job_variables:
        working_dir: "{{ $PWD }}" # The folder of `prefect deploy`, which the worker must see too.
        env:
          CORPUSMILL_CONFIG: examples/nightly.toml
    # schedules:
    #   - cron: "0 3 * * *"
    #     timezone: Asia/Seoul
