#!/bin/sh
# Prints what an order costs. Each line of it is ITEM,QUANTITY,PRICE.
awk -F, '{ sum += $3 } END { print sum + 0 }'
