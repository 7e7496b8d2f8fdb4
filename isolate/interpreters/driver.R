# The driver for R: see inside.py for the descriptors. Its names are in an environment of their own.
#
# Each visible value is printed, as at the prompt, but the last, which is the cell's output and value.

MAX_DEPTH <- 100

# None stays open, since the code may call closeAllConnections().
with_descriptor <- function(number, mode, use) {
  connection <- file(paste0("/dev/fd/", number), mode, raw = TRUE)
  on.exit(close(connection))
  use(connection)
}

# The format of shared/plain.py.

head_of <- function(tag, size) c(charToRaw(tag), writeBin(as.integer(size), raw(), endian = "big"))
sized <- function(tag, body) c(head_of(tag, length(body)), body)

encode_scalar <- function(value) {
  if (is.na(value) && !(is.double(value) && is.nan(value))) return(head_of("n", 0))
  switch(typeof(value),
    logical = head_of("b", value),
    integer = sized("i", writeBin(value, raw(), endian = "big")),
    double = sized("f", writeBin(value, raw(), endian = "big")),
    character = sized("s", charToRaw(iconv(enc2utf8(value), "UTF-8", "UTF-8", sub = "byte"))),
    stop("not plain data")
  )
}

# A vector of one is a scalar, names make a dict, and a data frame is a dict of its columns.
encode <- function(value, depth = MAX_DEPTH, is_column = FALSE) {
  if (is.null(value)) return(head_of("n", 0))
  if (is.factor(value) || inherits(value, "Date")) value <- as.character(value)
  is_frame <- is.data.frame(value)
  if (is_frame) value <- as.list(value)
  if (!depth || is.object(value) || !is.null(dim(value)) || !(is.atomic(value) || is.list(value))) {
    stop("not plain data")
  }
  if (is.raw(value)) return(sized("y", value))
  keys <- if (!is_column) names(value)
  if (is.atomic(value) && length(value) == 1 && is.null(keys) && !is_column) return(encode_scalar(value[[1]]))
  items <- if (is.atomic(value)) lapply(value, encode_scalar) else lapply(value, encode, depth - 1, is_frame)
  if (is.null(keys) || anyDuplicated(keys) || anyNA(keys) || !all(nzchar(keys))) {
    return(c(head_of("l", length(items)), unlist(items, use.names = FALSE)))
  }
  c(head_of("d", length(items)), unlist(rbind(lapply(keys, encode_scalar), items), use.names = FALSE))
}

# R takes some microseconds to encode each item.
MOST_ITEMS <- 1e5
count_items <- function(value) {
  if (is.object(value) && !is.data.frame(value) && is.list(value)) return(0)
  if (is.list(value)) sum(vapply(value, count_items, 0)) else if (is.raw(value)) 1 else length(value)
}

answer <- function(exit_code, record) {
  rest <- record[names(record) != "value"]
  body <- tryCatch(
    encode(if (count_items(record$value) > MOST_ITEMS) c(rest, truncated = TRUE) else record),
    error = function(problem) encode(rest)
  )
  header <- c(raw(1), charToRaw(sprintf("%d %d\n", exit_code, length(body))))
  with_descriptor(241, "wb", function(answers) writeBin(c(header, body), answers))
}

# Plots. A device that the code opens itself is left alone.

plots <- new.env()
open_device <- function(...) {
  plots$opened <- plots$opened + 1
  name <- file.path(tempdir(check = TRUE), sprintf("isolate-plot-%04d-%%04d.png", plots$opened))
  inches <- c(getOption("repr.plot.width", 7), getOption("repr.plot.height", 5))
  grDevices::png(name, inches[1], inches[2], units = "in", res = 100)
  plots$files <- c(plots$files, name)
}

take_plots <- function() {
  if (!plots$opened) return(list())
  for (number in rev(seq_along(.Devices))) {
    if (isTRUE(attr(.Devices[[number]], "filepath") %in% plots$files)) grDevices::dev.off(number)
  }
  files <- Sys.glob(file.path(tempdir(), "isolate-plot-*.png"))
  on.exit(unlink(files))
  lapply(files, function(file) list("text/plain" = "<plot>", "image/png" = readBin(file, "raw", file.size(file))))
}

# Running a cell.

show_value <- function(value) eval(quote(base::print(x)), list(x = value), globalenv())
run_in_global <- function(expression) withVisible(eval(expression, globalenv()))

evaluate <- function(code) {
  expressions <- parse(text = code, srcfile = srcfilecopy("<cell>", code), keep.source = TRUE, encoding = "UTF-8")
  for (index in seq_along(expressions)) {
    last <- run_in_global(expressions[[index]])
    if (last$visible && index < length(expressions)) show_value(last$value)
  }
  if (!length(expressions) || !last$visible) return(list())
  text <- paste(utils::capture.output(show_value(last$value)), collapse = "\n")
  c(if (nzchar(text)) list(text = text), list(value = last$value))
}

call_text <- function(call) deparse(call, nlines = 1)[1]
is_ours <- function(call) is.null(call) || grepl("^(eval\\(expression, globalenv|parse\\(text = code)", call_text(call))
heading <- function(kind, condition) {
  place <- if (!is_ours(conditionCall(condition))) paste(" in", call_text(conditionCall(condition)))
  paste0(kind, place, ": ", conditionMessage(condition), "\n")
}

describe <- function(error, calls) {
  texts <- vapply(calls, call_text, "")
  first <- max(which(vapply(calls, is_ours, NA)), 0)
  texts <- texts[seq_along(texts) > first & first > 0]
  texts <- utils::tail(texts[cumsum(grepl("^(\\.handleSimpleError|\\(function \\(signalled\\))", texts)) == 0], 50)
  trace <- paste0(sprintf("%d: %s\n", seq_along(texts), texts), collapse = "")
  list(class(error)[1], paste(conditionMessage(error), collapse = "\n"), paste0(trace, heading("Error", error)))
}

# R acts on the function that signals a condition, whatever its class: message(e) goes on, and stop(w) does not.
kind_of <- function(condition) {
  signallers <- list(error = stop, warning = warning, message = message)
  for (frame in rev(seq_len(sys.nframe()))) {
    for (kind in names(signallers)) {
      is_it <- identical(sys.function(frame), signallers[[kind]])
      if (is_it && identical(get0("cond", sys.frame(frame), inherits = FALSE), condition)) return(kind)
    }
  }
  c(intersect(c("error", "warning"), class(condition)), "other")[1]
}

# The cell ends if a condition of the class "error" gets past this.
handle <- function(condition, kind) {
  is_error <- inherits(condition, "error")
  if (kind == "error" && !is_error) {
    class(condition) <- c(class(condition), "error")
    stop(condition)
  } else if (kind == "warning" && getOption("warn") < 2) {
    if (getOption("warn") >= 0) cat(heading("Warning", condition), file = stderr())
    tryInvokeRestart("muffleWarning")
  } else if (kind == "message" && is_error) {
    cat(conditionMessage(condition), file = stderr())
    invokeRestart("muffleMessage")
  }
}

run <- function() {
  bytes <- with_descriptor(242, "rb", function(cell) readBin(cell, "raw", file.size("/dev/fd/242")))
  parts <- readBin(bytes, "character", 3)
  Encoding(parts) <- "UTF-8"
  literal <- function(text) eval(parse(text = text, encoding = "UTF-8", keep.source = FALSE), baseenv())
  environment <- literal(parts[3])
  if (length(environment)) {
    before <- Sys.getenv(names(environment), NA, names = TRUE)
    on.exit({
      Sys.unsetenv(names(before))
      if (!all(is.na(before))) do.call(Sys.setenv, as.list(before[!is.na(before)]))
    })
    do.call(Sys.setenv, environment)
  }
  plots$opened <- 0
  plots$files <- NULL
  calls <- list()
  record <- tryCatch(
    withCallingHandlers(
      allowInterrupts({
        if (nzchar(parts[2])) list2env(literal(parts[2]), globalenv())
        evaluate(gsub("\r\n", "\n", parts[1], fixed = TRUE))
      }),
      condition = function(signalled) {
        kind <- kind_of(signalled)
        if (kind == "error") calls <<- sys.calls()
        handle(signalled, kind)
      }
    ),
    error = function(error) list(error = describe(error, calls)),
    interrupt = function(interrupt) list(error = list("KeyboardInterrupt", "", "KeyboardInterrupt\n"))
  )
  flush(stdout())
  c(record, list(outputs = take_plots()))
}

# An interrupt that came too late for its cell must not hit the next.
forget_interrupts <- function() tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity)

close(driver)  # this file, which languages.py opened
options(device = open_device)
suspendInterrupts({
  answer(0L, list(outputs = list()))
  while (length(with_descriptor(240, "rb", function(wake) readBin(wake, "raw")))) {
    forget_interrupts()
    record <- run()
    answer(as.integer(!is.null(record$error)), record)
  }
})
