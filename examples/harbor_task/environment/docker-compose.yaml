# Harbor adds the rest of `main`, where the AI agent works.
services:
  main:
    depends_on:
      numbers:
        condition: service_healthy
  numbers:
    image: busybox:1.37
    working_dir: /srv
    command: sh -c 'seq 3 9 > index.html && exec httpd -f'
    healthcheck:
      test: wget -qO- localhost
