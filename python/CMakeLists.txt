Python_add_library(exattn_python MODULE
    native/fields.c native/framework.c native/interrupt.c native/module.c native/spare.c)
target_compile_definitions(exattn_python PRIVATE Py_LIMITED_API=0x030B0000)
target_include_directories(exattn_python SYSTEM PRIVATE ${EXATTN_DLPACK_INCLUDE})
if(EXATTN_XLA_INCLUDE)
    target_sources(exattn_python PRIVATE native/xla.c)
    target_include_directories(exattn_python SYSTEM PRIVATE ${EXATTN_XLA_INCLUDE})
else()
    target_sources(exattn_python PRIVATE native/xla_absent.c)
endif()
target_link_libraries(exattn_python PRIVATE exattn_static Threads::Threads ${CMAKE_DL_LIBS})
# The extension hides the C interface, so that it cannot be mixed up with a libexattn in the same process.
if(APPLE)
    target_link_options(exattn_python PRIVATE LINKER:-exported_symbol,_PyInit__native)
else()
    target_link_options(exattn_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/exattn)
set_target_properties(exattn_python PROPERTIES OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
    install(TARGETS exattn_python DESTINATION exattn)
else()
    # With the modules beside the extension, the package can be imported from the build folder.
    add_custom_target(exattn_python_modules
        COMMAND ${CMAKE_COMMAND} -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/exattn -DPACKAGE=${package}
                -P ${CMAKE_CURRENT_SOURCE_DIR}/copy_modules.cmake
        COMMENT "Copying the Python modules")
    add_dependencies(exattn_python exattn_python_modules)
endif()
