# Makes the modules in PACKAGE those of SOURCE. One that has moved must go, or it would still import.
file(GLOB_RECURSE present LIST_DIRECTORIES true RELATIVE ${PACKAGE} ${PACKAGE}/*)
list(FILTER present EXCLUDE REGEX "^_native\\.abi3\\.so|__pycache__")
foreach(path IN LISTS present)
    if(NOT EXISTS ${SOURCE}/${path})
        file(REMOVE_RECURSE ${PACKAGE}/${path})
    endif()
endforeach()
# An extension among the sources is another build's.
file(COPY ${SOURCE}/ DESTINATION ${PACKAGE} PATTERN *.so EXCLUDE PATTERN __pycache__ EXCLUDE)
