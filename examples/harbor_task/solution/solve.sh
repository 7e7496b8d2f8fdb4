#!/bin/sh
wget -qO- http://numbers/ | awk '{ sum += $1 } END { print sum }' > /app/sum.txt
