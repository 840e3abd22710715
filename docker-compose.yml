# One container per agent. The summary is printed, and the results are written to ./runs.
#
#   docker compose up --build --attach coordinator --exit-code-from coordinator
#   AGENTS=20 SCENARIO=terrain docker compose up
#   DATA=./survey SCENARIO=/data/mine.toml OPTIONS="--protocol average --report" docker compose up
#   PLUGIN=./examples/quantised_gossip.py OPTIONS="--protocol gossip" docker compose up
#
# Only with the first line's options does `up` return the run's exit status. docs/containers.md has the details.

x-swarm: &swarm
  image: swarmsbl
  pull_policy: never # `setup` builds it
  user: "${RUN_AS:-10001}:10001"
  init: true
  stop_grace_period: 3s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges=true"]
  environment:
    SWARMSBL_SECRET_FILE: /secret/swarm.secret

services:
  # Docker creates volumes and a missing ./runs as root, so only root can chown them. This service has no network,
  # and exits before the swarm starts. The setgid bit gives every file in ./runs the checkout's group.
  setup:
    <<: *swarm
    build:
      context: .
      args: [BASE_IMAGE]
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID]
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        swarmsbl secret --keep "$$SWARMSBL_SECRET_FILE"
        chown "${RUN_AS:-10001}" "$$SWARMSBL_SECRET_FILE"
        chown "${RUN_AS:-10001}:$$(stat -c %g /checkout)" runs
        chmod ug+rwx,g+s runs
    volumes:
      - secret:/secret
      - ./runs:/swarm/runs
      - ./Dockerfile:/checkout:ro

  coordinator:
    <<: *swarm
    entrypoint: [sh, -c, 'umask 002 && exec swarmsbl "$$@"', sh]
    command: coordinator "${SCENARIO:-sinc}" --listen 0.0.0.0:7600 --agents ${AGENTS:-10} ${OPTIONS:-} ${PLUGIN:+--plugin /plugins/mine.py}
    volumes:
      - &plugin ${PLUGIN:-/dev/null}:/plugins/mine.py:ro
      - secret:/secret:ro
      - ./runs:/swarm/runs
      - ${DATA:-.}:/data:ro
    depends_on:
      setup: { condition: service_completed_successfully }
    # Healthy once port 7600 (hex 1DB0) is open, so an invalid scenario ends `up` immediately.
    # The check polls in a loop: during a start_period, Docker 25 and later check only every 5 s, and earlier
    # versions reject the start_interval option that shortens this.
    healthcheck:
      test: [CMD-SHELL, 'until grep -q ":1DB0 " /proc/net/tcp; do sleep 0.1; done']
      interval: 1s
      timeout: 1h

  agent:
    <<: *swarm
    command: agent --coordinator coordinator:7600 --wait 30 ${PLUGIN:+--plugin /plugins/mine.py}
    deploy:
      replicas: ${AGENTS:-10}
    volumes:
      - *plugin
      - secret:/secret:ro
    depends_on:
      coordinator: { condition: service_healthy }

networks:
  default:
    internal: true

volumes:
  secret:
