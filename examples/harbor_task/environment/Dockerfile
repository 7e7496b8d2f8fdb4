FROM busybox:1.37
WORKDIR /app
RUN chmod 777 /app
