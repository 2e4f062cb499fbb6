# A relay and three clients. Each container sees its own bundle and no other.
# Needs Docker Engine 26 or later, for `subpath`.
name: beer

x-common: &common
  build: { context: .., dockerfile: deploy/Dockerfile }
  read_only: true
  tmpfs: /tmp
  cap_drop: [ALL]
  init: true

x-service: &service
  <<: *common
  entrypoint: [beer-service]
  restart: unless-stopped
  healthcheck:
    test: [CMD, test, "!", -e, /tmp/beer-is-stuck]
    retries: 1
  depends_on:
    admin: { condition: service_completed_successfully }

services:
  # Writes the bundles and ends. Later: docker compose run --rm admin status /bundles/admin
  admin:
    <<: *common
    command: init /fleet.toml --out /bundles
    volumes:
      - ./fleet.toml:/fleet.toml:ro
      - bundles:/bundles
  relay:
    <<: *service
    command: relay /bundle --state /state
    volumes:
      - { type: volume, source: bundles, target: /bundle, read_only: true, volume: { subpath: relays/relay-0 } }
      - relay:/state
  node-0:
    <<: *service
    command: client /bundle --state /state --out /state/result --stay
    volumes:
      - { type: volume, source: bundles, target: /bundle, read_only: true, volume: { subpath: nodes/node-0 } }
      - node-0:/state
  node-1:
    <<: *service
    command: client /bundle --state /state --out /state/result --stay
    volumes:
      - { type: volume, source: bundles, target: /bundle, read_only: true, volume: { subpath: nodes/node-1 } }
      - node-1:/state
  node-2:
    <<: *service
    command: client /bundle --state /state --out /state/result --stay
    volumes:
      - { type: volume, source: bundles, target: /bundle, read_only: true, volume: { subpath: nodes/node-2 } }
      - node-2:/state

volumes:
  bundles:
  relay:
  node-0:
  node-1:
  node-2:
